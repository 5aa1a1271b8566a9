import itertools

import numpy as np
import pytest

import alignloss
import conformance

SPEECH = np.load(conformance.FIXTURES / "speech.npz")
LOGITS = [SPEECH["logits"][:length, n, None] for n, length in enumerate(SPEECH["input_lengths"])]
TARGETS = [list(row[:length]) for row, length in zip(SPEECH["targets"], SPEECH["target_lengths"])]
WILDCARD = 100


def edges(logits, target):
    spans = alignloss.ctc_align(logits, [target], wildcard=WILDCARD).spans(0)
    return np.array([(span.start, span.end) for span in spans if span.label != WILDCARD])


@pytest.mark.parametrize(("first", "left_out", "last"), list(itertools.permutations(range(3))))
def test_a_wildcard_keeps_letters_in_place_around_a_recording_with_no_text(first, left_out, last):
    offset = len(LOGITS[first]) + len(LOGITS[left_out])
    alone = [edges(LOGITS[first], TARGETS[first]), offset + edges(LOGITS[last], TARGETS[last])]
    joined = np.concatenate([LOGITS[first], LOGITS[left_out], LOGITS[last]])
    together = edges(joined, [*TARGETS[first], WILDCARD, *TARGETS[last]])
    moved = together - np.concatenate(alone)
    # Alone, a last letter is held through a word separator that the model hears after it. The
    # wildcard takes those frames over, so that one letter may end sooner.
    before_wildcard = len(TARGETS[first]) - 1
    assert moved[before_wildcard, 1] <= 3
    assert np.abs(moved[:, 0]).max() <= 3
    assert np.abs(np.delete(moved[:, 1], before_wildcard)).max() <= 3
