"""CTC's second derivative, in float64 on the CPU.

The forward recursion is alpha(t, s) = emission(t, s) + logsumexp(alpha(t - 1, s - k)), for k of 0,
1 and sometimes 2. The softmax inside that logsumexp is the probability that a path at (t, s) came
by step k, so the occupancy flows back through those probabilities. Every quantity here travels with
its derivative along the given vector, whose name starts with `d_`.

Samples of like length go together. The forward pass keeps one frame of each stretch of frames, and
the backward pass computes the stretch again, so memory grows with the root of the length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import arrays
from .labels import Labels

_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]

_LOWEST = np.finfo(np.float64).min
_STATES_IN_A_GROUP = 1 << 13  # Of one frame, which then stays in the cache.
_NUMBERS_IN_A_STRETCH = 1 << 19


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def ctc_hessian_product(
    scores: ArrayLike,
    vector: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    allow_blank_labels: bool = False,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
) -> arrays.Array:
    """The derivative of `ctc_loss_and_grad`'s gradient along `vector`, shaped like `scores`.

    It is 0 in padding and for a sample with no alignment, and NaN in the used frames of a sample
    whose loss is NaN. A bad label or length gives NaN too: the loss has already raised any error.
    """
    given = arrays.batch_major(arrays.as_ctc_scores(scores, layout), layout)
    if np.shape(vector) != np.shape(scores):
        raise ValueError(f"vector has shape {np.shape(vector)}, but scores has {np.shape(scores)}")
    samples, frames, classes = given.shape
    blank %= classes
    labels = Labels(given.shape, targets, input_lengths, target_lengths)
    states, last_state, is_faulty = _states(labels, samples, blank)
    lengths = np.full(samples, frames) if labels.input_lengths is None else labels.input_lengths
    is_wild = states == wildcard if wildcard else np.zeros(states.shape, bool)
    is_class = (states >= 0) & (states < classes)
    is_faulty |= ~(is_class | is_wild).all(axis=1) | (lengths < 0) | (lengths > frames)
    if not allow_blank_labels:
        is_faulty |= (states[:, 1::2] != blank).sum(axis=1) < last_state // 2
    lengths = lengths.clip(0, frames)
    may_skip = (np.arange(states.shape[1]) % 2 == 1) & (states != np.roll(states, 2, axis=1))

    product = np.zeros(np.shape(scores), arrays.real_type(given))
    out, direction = (arrays.batch_major(np.asarray(x), layout) for x in (product, vector))
    for members in _groups(lengths, last_state):
        part = (members, slice(last_state[members].max() + 1))
        group = _Group(
            members,
            lengths[members],
            last_state[members],
            np.where(is_class, states, blank)[part],
            is_wild[part],
            may_skip[part],
            (given, direction),
            from_logits,
            wildcard_log_prob,
        )
        has_path, has_nan = _write_product(group, out)
        for n, is_aligned, is_nan in zip(members, has_path, has_nan | is_faulty[members]):
            if is_nan or not is_aligned:
                out[n, : lengths[n]] = np.nan if is_nan else 0.0
    return product


def _groups(lengths: _Integers, last_state: _Integers) -> Iterator[_Integers]:
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        widths = np.maximum.accumulate(last_state[order[:_STATES_IN_A_GROUP]]) + 1
        fitting = (widths * np.arange(1, len(widths) + 1) <= _STATES_IN_A_GROUP).sum()
        count = max(min(fitting, (2 * lengths[order] >= lengths[order[0]]).sum()), 1)
        yield order[:count]
        order = order[count:]


class _Stretch(NamedTuple):
    """Some frames of a group, each array (frames, samples, ...). `probs` is for logits only."""

    is_used: NDArray[np.bool_]
    emission: _Floats
    d_emission: _Floats
    probs: _Floats | None
    d_log_probs: _Floats


class _Group(NamedTuple):
    members: _Integers
    lengths: _Integers
    last_state: _Integers
    columns: _Integers  # This and the next two are (samples, states).
    is_wild: NDArray[np.bool_]
    may_skip: NDArray[np.bool_]
    inputs: tuple[NDArray[Any], NDArray[Any]]  # The whole batch's scores and vector.
    from_logits: bool
    wildcard_log_prob: float

    def read(self, frames: range) -> _Stretch:
        is_used = np.array(frames)[:, None] < self.lengths
        t, n = np.nonzero(is_used)
        log_probs, d_log_probs = np.zeros((2, *is_used.shape, self.inputs[0].shape[2]))
        log_probs[t, n], d_log_probs[t, n] = (
            x[self.members[n], frames.start + t] for x in self.inputs
        )
        d_log_probs[log_probs == -np.inf] = 0.0
        probs = None
        if self.from_logits:
            log_probs = _below_peak(log_probs)
            probs, normalisers = _softmax(log_probs, axis=2)
            log_probs -= np.maximum(normalisers, _LOWEST)
            d_log_probs -= (probs * d_log_probs).sum(axis=2, keepdims=True)

        emission, d_emission = (
            np.where(self.is_wild, wild, np.take_along_axis(x, self.columns[None], 2))
            for x, wild in ((log_probs, self.wildcard_log_prob), (d_log_probs, 0.0))
        )
        # Paths wait out the padding, and one frame more, in their last state.
        is_last = np.arange(self.columns.shape[1]) == self.last_state[:, None]
        emission = np.where(is_used[..., None], emission, np.where(is_last, 0.0, -np.inf))
        return _Stretch(is_used, emission, d_emission, probs, d_log_probs)

    def write(self, frames: range, stretch: _Stretch, flows: _Floats, out: _Floats) -> None:
        """From each state's occupancy and its derivative, (2, frames, samples, states)."""
        occupancy, d_occupancy = np.where(self.is_wild, 0.0, flows)
        shape = stretch.d_log_probs.shape
        cells = np.arange(shape[0] * shape[1]).reshape(*shape[:2], 1) * shape[2] + self.columns
        product = -np.bincount(cells.ravel(), d_occupancy.ravel(), math.prod(shape)).reshape(shape)
        if stretch.probs is not None:
            # The gradient is the softmax times the frame's total, less the occupancy.
            total, d_total = (x.sum(axis=2, keepdims=True) for x in (occupancy, d_occupancy))
            product += stretch.probs * (stretch.d_log_probs * total + d_total)
        t, n = np.nonzero(stretch.is_used)
        out[self.members[n], frames.start + t] = product[t, n]


def _states(
    labels: Labels, samples: int, blank: int
) -> tuple[_Integers, _Integers, NDArray[np.bool_]]:
    """Each state's class (N, 2L + 1), each target's last state, and whether its length is bad."""
    targets, room = labels.targets, labels.targets.shape[-1]
    given = np.full(samples, room) if labels.target_lengths is None else labels.target_lengths
    lengths = np.clip(given, 0, room).astype(np.int64)
    starts = np.arange(samples) * room if targets.ndim == 2 else np.cumsum(lengths) - lengths
    is_bad = (lengths != given) | (starts + lengths > targets.size)
    lengths[is_bad] = 0
    sample, position = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])
    states = np.full((samples, 2 * lengths.max(initial=0) + 1), blank, np.int64)
    states[sample, 2 * position + 1] = targets.ravel()[starts[sample] + position]
    return states, 2 * lengths, is_bad


def _write_product(group: _Group, out: _Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns whether each sample has a path, and whether it has a score that makes it NaN."""
    samples, states = group.columns.shape
    frames = range(group.lengths.max() + 1)
    size = max(
        _NUMBERS_IN_A_STRETCH // (samples * (states + out.shape[2])), math.isqrt(len(frames))
    )
    parts = [frames[start : start + size] for start in frames[::size]]
    barriers = np.zeros((3, samples, states))
    barriers[2, ~group.may_skip] = -np.inf

    # Alpha and its derivative. Two unreachable states lie before the first.
    start = np.zeros((2, samples, states + 2))
    start[0] = np.where(np.arange(states + 2) == 2, 0.0, -np.inf)
    checkpoints, has_nan = [start], np.zeros(samples, bool)
    for part in parts:
        stretch = group.read(part)
        has_nan |= ~(stretch.emission < np.inf).all(axis=(0, 2))
        table, weights = _advance(checkpoints[-1], stretch, barriers)
        checkpoints.append(table[:, -1].copy())

    flow = np.zeros_like(start)
    flow[0] = checkpoints.pop()[0] > -np.inf
    has_path = np.asarray(flow[0].any(axis=1))
    for part, checkpoint in zip(reversed(parts), reversed(checkpoints)):
        if part is not parts[-1]:  # The last stretch is still there.
            stretch = group.read(part)
            table, weights = _advance(checkpoint, stretch, barriers)
        d_sources, flows = _by_step(table[1]), np.empty((2, len(part), samples, states))
        for t in reversed(range(len(part))):
            occupancy, d_occupancy = flows[:, t] = flow[:, :, 2:]
            gain = d_sources[t] - (weights[t] * d_sources[t]).sum(axis=0)
            moved = np.stack(
                [weights[t] * occupancy, weights[t] * (d_occupancy + gain * occupancy)]
            )
            flow = np.zeros_like(start)
            for step in range(3):
                flow[:, :, 2 - step : states + 2 - step] += moved[:, step]
        group.write(part, stretch, flows, out)
    return has_path, has_nan


def _advance(start: _Floats, stretch: _Stretch, barriers: _Floats) -> tuple[_Floats, list[_Floats]]:
    """A table whose row t is what frame t starts from, and each frame's weights of the 3 steps."""
    table = np.repeat(start[:, None], len(stretch.emission) + 1, axis=1)
    (sources, d_sources), all_weights = map(_by_step, table), []
    # A constant for each frame changes no weight, and taking it out keeps a mask's digits away.
    for t, emission in enumerate(_below_peak(stretch.emission)):
        weights, arrival = _softmax(sources[t] + barriers, axis=0)
        table[0, t + 1, :, 2:] = _below_peak(arrival[0] + emission)
        table[1, t + 1, :, 2:] = (weights * d_sources[t]).sum(axis=0) + stretch.d_emission[t]
        all_weights.append(weights)
    return table, all_weights


def _by_step(table: _Floats) -> _Floats:
    """A view (T, 3, N, S) of the state that lies 0, 1 and 2 steps before each."""
    windows = np.lib.stride_tricks.sliding_window_view(table, 3, axis=2)
    return np.moveaxis(windows[..., ::-1], 3, 1)


def _below_peak(values: _Floats) -> _Floats:
    return np.asarray(values - values.max(axis=-1, keepdims=True, initial=_LOWEST))


def _softmax(values: _Floats, axis: int) -> tuple[_Floats, _Floats]:
    """The softmax and the logsumexp, which are 0 and -inf where every value is -inf."""
    peak = values.max(axis=axis, keepdims=True, initial=_LOWEST)
    weights = np.exp(np.subtract(values, peak, order="C"))
    total = weights.sum(axis=axis, keepdims=True)
    weights /= np.maximum(total, 1.0)
    return weights, peak + np.log(total)
