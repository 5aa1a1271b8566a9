"""Forced alignment and posteriors. test_instruction_sets.py repeats this file on each set."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import alignloss
import conformance
import enumeration
from alignloss import reference
from conformance import make_case, random_case


def call(function, case):
    arrays = (case.scores, case.targets, case.input_lengths, case.target_lengths)
    return function(*arrays, blank=case.blank, layout="NTC", from_logits=case.from_logits)


def progress(path, blank):
    """Each frame's state, counting the blanks between labels."""
    path = np.array(path, int)
    started = np.cumsum((np.diff(path, prepend=blank) != 0) & (path != blank))
    return 2 * started - (path != blank)


def plain_viterbi(scores, target, blank):
    """With a full table and no checkpoints. Ties go to the later state."""
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    best, steps = np.where(np.arange(len(states)) == 0, 0.0, -np.inf), []
    for row in scores.astype(float):
        options = np.full((3, len(states)), -np.inf)
        options[0], options[1, 1:] = best, best[:-1]
        options[2, 2:] = np.where(states[2:] != states[:-2], best[:-2], -np.inf)
        steps.append(options.argmax(0))
        best = options.max(0) + row[states]
    state = len(states) - 1 - best[::-1][:2].argmax()
    if best[state] == -np.inf:
        return [-1] * len(scores)
    path = []
    for step in reversed(steps):
        path.append(states[state])
        state -= step[state]
    return path[::-1]


@pytest.mark.parametrize("frames", [0, 1, 2, 4, 6])
@pytest.mark.parametrize("labels", [0, 1, 2, 3])
@pytest.mark.parametrize("deviation", [0, 0.7, 100])
def test_against_every_path_with_ties_and_masks(frames, labels, deviation):
    case = random_case("ctc", 12, frames, 3, labels, deviation=deviation, blank=labels % 3)
    case = case.replace(scores=case.scores.round(), from_logits=False)
    case.scores[6:][np.random.default_rng(0).random(case.scores[6:].shape) < 0.15] = -np.inf
    alignment = call(alignloss.ctc_align, case)
    for n, scores in enumerate(case.scores):
        paths = list(enumeration.ctc_paths(scores, case.targets[n], case.blank))
        best = max((log_prob for log_prob, _ in paths), default=-np.inf)
        assert alignment.log_prob[n] == best
        if best == -np.inf:
            assert (alignment.path[n] == -1).all()
            assert alignment.spans(n) == []
            continue
        ties = [[c for _, c in arcs] for log_prob, arcs in paths if log_prob == best]
        assert alignment.path[n].tolist() in ties
        furthest = np.max([progress(path, case.blank) for path in ties], axis=0)
        np.testing.assert_array_equal(progress(alignment.path[n], case.blank), furthest)


@settings(max_examples=150)
@given(
    frames=st.integers(1, 400),
    crowding=st.floats(0, 1),
    classes=st.integers(2, 40),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    has_ties=st.booleans(),
)
def test_checkpointed_blocks_give_the_path_of_a_full_table(
    frames, crowding, classes, dtype, has_ties
):
    case = random_case("ctc", 2, frames, classes, int(crowding * frames), ragged=True)
    # Whole multiples keep the two orders of summation exact.
    case = case.replace(scores=(case.scores * (1 if has_ties else 256)).round()).astype(dtype)
    alignment = call(alignloss.ctc_align, case)
    for n, length in enumerate(case.input_lengths):
        expected = plain_viterbi(case.scores[n, :length], case.target_list[n], 0)
        assert alignment.path[n].tolist() == expected + [-1] * (frames - length)


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_conformance(case):
    alignment, posteriors = call(alignloss.ctc_align, case), call(alignloss.ctc_posteriors, case)
    loss = case.expected[0]
    occupancy = -case.replace(from_logits=False).run(reference)[1]
    occupancy[np.isnan(loss)[:, None] & case.used] = np.nan
    np.testing.assert_allclose(posteriors, occupancy, atol=2e-5)
    assert not alignment.frame_log_probs[~case.used].any()
    for n, length in enumerate(case.input_lengths):
        if not np.isfinite(loss[n]):
            np.testing.assert_equal(alignment.log_prob[n], -loss[n])
            assert (alignment.path[n] == -1).all()
            continue
        scores = case.scores[n, :length].astype(float)
        path = plain_viterbi(scores, case.target_list[n], case.blank)
        assert alignment.path[n, :length].tolist() == path
        terms = scores[np.arange(length), path] - case.from_logits * np.logaddexp.reduce(scores, 1)
        np.testing.assert_allclose(alignment.frame_log_probs[n, :length], terms, 1e-6, 1e-6)
        np.testing.assert_allclose(alignment.log_prob[n], terms.sum(), 1e-6, 2e-5)
        assert [span.label for span in alignment.spans(n)] == list(case.target_list[n])


def test_spans():
    probabilities = [[0.1, 0.9], [0.3, 0.7], [0.9, 0.1], [0.4, 0.6], [0.5, 0.5]]
    case = make_case("a repeat", "ctc", [np.log(probabilities)], [[1, 1]], [4])
    first, second = call(alignloss.ctc_align, case).spans(0)
    assert first == pytest.approx((1, 0, 2, 0.8))
    assert second == pytest.approx((1, 3, 4, 0.6))


@pytest.mark.parametrize("function", [alignloss.ctc_align, alignloss.ctc_posteriors])
@pytest.mark.parametrize("case", conformance.bad_cases("ctc"), ids=str)
def test_bad_input(case, function):
    with pytest.raises(ValueError, match=case.error):
        call(function, case)


def test_a_planted_path_through_ten_minutes_of_speech():
    rng = np.random.default_rng(0)
    path = np.repeat(rng.integers(0, 32, 10_000), rng.integers(1, 6, 10_000))
    scores = rng.random((len(path), 1, 32), np.float32)
    scores[np.arange(len(path)), 0, path] += 1
    alignment = alignloss.ctc_align(scores, [enumeration.collapse(path, 0)])
    np.testing.assert_array_equal(alignment.path[0], path)


def test_an_alignment_that_the_first_release_pickled():
    pickled = conformance.STORED / "v1/alignment.pickle"
    alignment, spans = pickle.loads(pickled.read_bytes())
    assert type(alignment) is alignloss.Alignment
    assert alignment.path.tolist() == [[1, 1, 0, 2]]
    np.testing.assert_allclose(alignment.spans(0), spans)
    assert [(span.label, span.start, span.end) for span in spans] == [(1, 0, 2), (2, 3, 4)]
