"""A word's times are where its sound begins and ends, on made-up audio whose edges are known."""

import itertools

import numpy as np
import pytest

from alignloss._speech.sounds import UNKNOWN, sounds_of
from alignloss.speech import align_scores
from made_up_speech import FRAME, RATE, VOCABULARY, edges_of, random_lines, spoken

TEXT = "sam is on a mat, so tim sits, in a sofa"


def errors(samples, logits, edges, text=TEXT, rate=RATE):
    result = align_scores(logits, VOCABULARY, text, FRAME, audio=samples, rate=rate)
    return abs(edges_of(result.words) - edges)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
@pytest.mark.parametrize("gain", [1e-4, 1, 3e4])
def test_edges_at_any_rate_and_level(rate, gain):
    samples, logits, edges = spoken(TEXT, rate=rate)
    found = errors(gain * samples, logits, edges, rate=rate)
    assert found.mean() < 0.008 and found.max() < 0.025


def test_with_no_audio_the_times_are_still_better_than_the_spikes():
    _, logits, edges = spoken(TEXT)
    result = align_scores(logits, VOCABULARY, TEXT, FRAME)
    spikes = np.array([x[:2] for x in result._timing.spikes.values()])
    assert abs(edges_of(result.words) - edges).mean() < 0.6 * abs(spikes - edges).mean()


@pytest.mark.parametrize("kind", ["noise", "tone"])
def test_a_loud_background_is_no_worse_than_no_audio(kind):
    text = "\n".join(random_lines(6))
    samples, logits, edges = spoken(text)
    random, ticks = np.random.default_rng(0), np.arange(len(samples))
    added = random.normal(size=len(ticks)) if kind == "noise" else np.sin(0.17 * ticks)
    found = errors(samples + added * samples.std() / added.std() / 2, logits, edges, text)
    assert found.mean() < errors(None, logits, edges, text).mean()


@pytest.mark.parametrize("lag", [-0.1, 0.3])
def test_a_model_that_writes_early_or_late(lag):
    text = "\n".join(random_lines(6))
    assert errors(*spoken(text, lag=lag), text).mean() < 0.01


def test_subwords_in_long_frames():
    text = "\n".join(random_lines(30))  # Its words are more than are searched at once.
    samples, logits, edges = spoken(text)
    best = logits.argmax(1)
    frames = np.flatnonzero(best > 1)[::2] // 4
    tokens = [
        "\u2581" * (i == 0) + word[i : i + 2]
        for word in text.split()
        for i in range(0, len(word), 2)
    ]
    names = sorted(set(tokens))
    path = np.full(len(logits) // 4, len(names))
    path[frames] = [*map(names.index, tokens)]
    scores = 12 * np.eye(len(names) + 1)[path]
    result = align_scores(scores, names, text, 4 * FRAME, -1, samples, RATE)
    assert abs(edges_of(result.words) - edges).mean() < 0.01


def test_a_space_that_is_written_after_the_pause_does_not_lengthen_the_word():
    samples, logits, edges = spoken(TEXT)
    spikes = np.flatnonzero(logits.argmax(1))
    for here, following in itertools.pairwise(spikes):
        if logits[here].argmax() == 1 and following - here > 12:
            logits[[here, following - 1]] = logits[[following - 1, here]]
    assert errors(samples, logits, edges).max() < 0.025


@pytest.mark.parametrize("seed", range(5))
def test_words_keep_their_order_and_a_length_whatever_the_scores(seed):
    random = np.random.default_rng(seed)
    frames = random.integers(45, 200)
    samples = random.normal(size=320 * frames) * (random.random(frames) < 0.3).repeat(320)
    logits = random.normal(0, 0.5, (frames, len(VOCABULARY)))
    result = align_scores(logits, VOCABULARY, f"{TEXT} 1 2", FRAME, 0, samples, RATE)
    edges = edges_of(result.words)
    assert (np.diff(edges.ravel()) >= 0).all() and (np.diff(edges) > 0).all()
    assert edges.min() >= 0 and edges.max() <= frames * FRAME + 1e-9


def test_other_alphabets_have_the_same_kinds_of_sound():
    assert sounds_of("\u0441\u0430\u043c\u0430") == sounds_of("\u03c3\u03ac\u03bc\u03b1")
    assert sounds_of("\u0441\u0430\u043c\u0430") == sounds_of("SAM\u00c9") != sounds_of("same")
    assert sounds_of("\u6771\u4eac") == [(0, UNKNOWN), (1, UNKNOWN)]
