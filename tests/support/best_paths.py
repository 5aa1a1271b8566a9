"""Best paths from a list of all paths, and checks that every front end and device shares.

A check takes the function under test, with NumPy's interface.
"""

import itertools

import numpy as np

from lattice_paths import paths

RNNT = [(1, 0), (0, 1)]
STEPS = [RNNT, [(0, 1), (1, 0)], [(1, 1), (1, 0)], [(1, 0), (3, 0), (0, 1), (2, 1), (1, 0)]]
DURATIONS = [None, [0, 1, 3], [1, 2]]


def best_path(steps, end, weight_of):
    """Its log-weight and its arcs (t, u, arc), with ties settled from the last node back."""

    def rank(path):
        ties = [(-steps[arc][1], steps[arc][0], -arc) for *_, arc in reversed(path)]
        return sum(map(weight_of, path)), ties

    path = max(paths(steps, (0, 0), end), key=rank, default=None)
    return (-np.inf, []) if path is None or rank(path)[0] == -np.inf else (rank(path)[0], path)


def small_lattices(width, dtype, has_ties):
    """Every size up to 4 frames and 3 labels, with masks, and with NaN in the padding."""
    random = np.random.default_rng(0)
    frames, labels = np.mgrid[:5, :4].reshape(2, -1)
    scores = random.normal(0, 0.5 if has_ties else 2, (len(frames), 4, 4, width))
    scores = (scores.round() if has_ties else scores).astype(dtype)
    scores[random.random(scores.shape) < 0.08] = -np.inf
    for sample, frame_count, label_count in zip(scores, frames, labels):
        sample[frame_count:] = sample[:, label_count + 1 :] = np.nan
    return scores, frames, labels


def check_lattice_align(lattice_align, steps, dtype, has_ties):
    scores, frames, labels = small_lattices(len(steps), dtype, has_ties)
    log_weight, taken = lattice_align(scores, steps, frames, labels)
    assert log_weight.dtype == taken.dtype == dtype
    for n, sample in enumerate(scores.astype(np.float64)):
        weight, path = best_path(steps, (frames[n], labels[n]), sample.__getitem__)
        np.testing.assert_allclose(log_weight[n], weight, np.finfo(dtype).eps)
        assert np.argwhere(taken[n] == 1).tolist() == list(map(list, path))
        assert np.count_nonzero(taken[n]) == len(path)


def log_softmax(scores):
    with np.errstate(invalid="ignore"):
        total = np.logaddexp.reduce(scores.astype(np.float64), -1, keepdims=True)
        return np.where(total == -np.inf, total, scores - total)


def transducer_path(logits, target, frames, durations):
    """For the blank 0: the log-probability, and each label's start, end and log-probability."""
    tokens = log_softmax(logits[..., : logits.shape[-1] - len(durations or ())])
    steps, lasts = RNNT, np.zeros((*logits.shape[:2], 1))
    if durations:
        steps = [(d, is_label) for d in durations for is_label in (0, 1) if d + is_label]
        lasts = log_softmax(logits[..., -len(durations) :])

    def weight_of(place):
        t, u, (duration, is_label) = *place[:2], steps[place[2]]
        if durations and is_label and t + duration >= frames:
            return -np.inf
        column = durations.index(duration) if durations else 0
        return tokens[t, u, target[u] if is_label else 0] + lasts[t, u, column]

    weight, path = best_path(steps, (frames, len(target)), weight_of)
    spans = [
        (t, t + max(steps[a][0], 1), tokens[t, u, target[u]]) for t, u, a in path if steps[a][1]
    ]
    return weight, spans or [(-1, -1, -np.inf)] * len(target)


def check_rnnt_align(rnnt_align, durations, dtype):
    logits, frames, labels = small_lattices(3 + len(durations or ()), dtype, has_ties=False)
    targets = np.random.default_rng(1).integers(1, 3, (len(logits), 3))
    found = rnnt_align(logits, targets, frames, labels, blank=0, durations=durations)
    tolerance = 8 * np.finfo(dtype).eps
    for n, count in enumerate(labels):
        weight, spans = transducer_path(logits[n], targets[n, :count], frames[n], durations)
        np.testing.assert_allclose(found.log_prob[n], weight, tolerance, tolerance)
        expected = np.transpose(spans + [(-1, -1, 0)] * (3 - count))
        np.testing.assert_allclose([x[n] for x in found[:3]], expected, tolerance, tolerance)


def check_tied_labels_come_first(rnnt_align):
    """The blank and the label differ in probability, so the order of a sum could break the tie."""
    logits = np.broadcast_to(np.float32([0.3, -1.7, 0.9]), (1, 70, 41, 3))
    found = rnnt_align(logits, np.ones((1, 40), int), [70], [40], blank=0)
    assert (found.start.tolist(), found.end.tolist()) == ([[0] * 40], [[1] * 40])


def rectangles(tokens, frames):
    u, t = np.ogrid[: max(tokens), : max(frames)]
    return np.array([(u < height) & (t < width) for height, width in zip(tokens, frames)])


def check_maximum_path(maximum_path, layout, dtype, has_ties):
    random = np.random.default_rng(0)
    tokens, frames = np.transpose([(0, 0), *((u, t) for t in range(1, 8) for u in range(1, t + 1))])
    mask = rectangles(tokens, frames)
    value = random.normal(0, 0.6 if has_ties else 4, mask.shape)
    value = np.where(mask, value.round() if has_ties else (value * 32).round() / 32, np.nan)
    expected = np.zeros(mask.shape, dtype)
    for n in range(1, len(mask)):
        t = np.arange(frames[n])
        moves = itertools.combinations(t[1:], tokens[n] - 1)  # The earliest come first.
        by_frame = (np.searchsorted(x, t, side="right") for x in moves)
        expected[n, max(by_frame, key=lambda u, n=n, t=t: value[n, u, t].sum()), t] = 1
    arrays = [x if layout == "NLT" else x.swapaxes(1, 2) for x in (value, mask, expected)]
    for order in "CF":
        path = maximum_path(np.array(arrays[0], dtype, order=order), arrays[1], layout=layout)
        assert path.dtype == dtype
        np.testing.assert_array_equal(path, arrays[2])


def check_faults_stay_in_their_sample(maximum_path):
    mask = rectangles([2] * 4 + [3], [3] * 4 + [2])
    value = np.zeros(mask.shape, np.float32)
    value[1, 0, 1], value[2, 1, 1], value[3, :, 1] = np.nan, np.inf, -np.inf
    path = maximum_path(value, mask)
    assert path[0].tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
    np.testing.assert_array_equal(path[1:3], np.where(mask[1:3], np.nan, 0))
    assert not path[3:].any()
