"""The losses in plain float64 NumPy, short enough to check by hand.

Nothing here is shared with the kernels. It is slow, and trusts its labels and lengths.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "ctc_loss",
    "ctc_loss_and_grad",
    "rnnt_loss",
    "rnnt_loss_and_grad",
    "tdt_loss",
    "tdt_loss_and_grad",
]

_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]


def ctc_loss(*args: Any, **kwargs: Any) -> _Floats:
    """The (N,) losses of `ctc_loss_and_grad`, from scores (T, N, C).

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((3, 1, 2))
        >>> reference.ctc_loss(logits, [[1]]).round(4)
        array([0.2877])
    """
    return ctc_loss_and_grad(*args, **kwargs)[0]


def rnnt_loss(*args: Any, **kwargs: Any) -> _Floats:
    """The (N,) losses of `rnnt_loss_and_grad`, from scores (N, T, U + 1, C).

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((1, 2, 2, 2))
        >>> reference.rnnt_loss(logits, [[1]]).round(4)
        array([1.3863])
    """
    return rnnt_loss_and_grad(*args, **kwargs)[0]


def tdt_loss(*args: Any, **kwargs: Any) -> _Floats:
    """The (N,) losses of `tdt_loss_and_grad`, from scores (N, T, U + 1, C + D).

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((1, 3, 2, 7))
        >>> reference.tdt_loss(logits, [[1]], durations=[0, 1, 2], sigma=0.05).round(4)
        array([4.1557])
    """
    return tdt_loss_and_grad(*args, **kwargs)[0]


def ctc_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    zero_infinity: bool = False,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
) -> tuple[_Floats, _Floats]:
    """Like `alignloss.ctc_loss_and_grad`, after Graves et al. (2006), section 4.

    The scores are (T, N, C), and so is the gradient. Nothing is checked.

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((3, 1, 2))
        >>> _, gradient = reference.ctc_loss_and_grad(logits, [[1]])
        >>> np.allclose(gradient.sum(-1), 0)
        True
    """
    axes = {"TNC": (1, 0, 2), "NTC": (0, 1, 2)}[layout]
    batch = np.asarray(scores).astype(np.float64).transpose(axes)
    loss, grad = np.zeros(len(batch)), np.zeros_like(batch)
    for n, (frames, target) in enumerate(_samples(batch, targets, input_lengths, target_lengths)):
        log_probs = _log_probs(batch[n, :frames], from_logits)
        classes = batch.shape[-1]
        with_wildcard = np.pad(log_probs, ((0, 0), (0, 1)), constant_values=wildcard_log_prob)
        columns = np.where(target == wildcard, classes, target)
        loss[n], occupancy = _ctc_lattice(with_wildcard, columns, blank % classes)
        grad[n, :frames] = _gradient(loss[n], log_probs, occupancy[:, :classes], from_logits)
    return np.where(zero_infinity & (loss == np.inf), 0.0, loss), grad.transpose(axes)


def rnnt_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> tuple[_Floats, _Floats]:
    """Like `alignloss.rnnt_loss_and_grad`, after Graves (2012), section 2.

    The scores are (N, T, U + 1, C), and so is the gradient. Nothing is checked.

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((1, 2, 2, 2))
        >>> _, gradient = reference.rnnt_loss_and_grad(logits, [[1]])
        >>> np.allclose(gradient.sum(-1), 0)
        True
    """
    batch = np.asarray(scores).astype(np.float64)
    loss, grad = np.zeros(len(batch)), np.zeros_like(batch)
    for n, (frames, target) in enumerate(_samples(batch, targets, input_lengths, target_lengths)):
        used = np.s_[n, :frames, : len(target) + 1]
        log_probs = _log_probs(batch[used], from_logits)
        loss[n], occupancy = _rnnt_lattice(log_probs, target, blank, fastemit_lambda, delay_penalty)
        grad[used] = _gradient(loss[n], log_probs, occupancy, from_logits)
    return np.where(zero_infinity & (loss == np.inf), 0.0, loss), grad


def tdt_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    durations: Sequence[int],
    blank: int = 0,
    sigma: float = 0.0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> tuple[_Floats, _Floats]:
    """Like `alignloss.tdt_loss_and_grad`, after Xu et al. (2023), section 3.

    The scores are (N, T, U + 1, C + D), and so is the gradient. Nothing is checked.

    Examples:
        >>> import numpy as np
        >>> from alignloss import reference
        >>> logits = np.zeros((1, 3, 2, 7))
        >>> _, gradient = reference.tdt_loss_and_grad(logits, [[1]], durations=[0, 1, 2])
        >>> np.allclose(gradient.sum(-1), 0)
        True
    """
    batch = np.asarray(scores).astype(np.float64)
    loss, grad = np.zeros(len(batch)), np.zeros_like(batch)
    for n, (frames, target) in enumerate(_samples(batch, targets, input_lengths, target_lengths)):
        used = np.s_[n, :frames, : len(target) + 1]
        parts = np.split(batch[used], [-len(durations)], axis=-1)
        tokens, jumps = (_log_probs(part, from_logits) for part in parts)
        positions = np.arange(len(target))
        earliness = (frames - 1) / 2 - np.arange(frames)[:, None]
        wait = tokens[:, :, blank] - sigma
        emit = tokens[:, positions, target] - sigma + delay_penalty * earliness
        loss[n], waited, emitted = _tdt_lattice(wait, emit, jumps, durations)

        of_tokens, of_jumps = np.zeros_like(tokens), waited + emitted
        of_tokens[:, :, blank] = waited.sum(axis=-1)
        of_tokens[:, positions, target] = (1 + fastemit_lambda) * emitted[:, :-1].sum(axis=-1)
        gradients = [
            _gradient(loss[n], *part, from_logits)
            for part in ((tokens, of_tokens), (jumps, of_jumps))
        ]
        grad[used] = np.concatenate(gradients, axis=-1)
    return np.where(zero_infinity & (loss == np.inf), 0.0, loss), grad


@np.errstate(invalid="ignore", over="ignore")
def _ctc_lattice(log_probs: _Floats, target: _Integers, blank: int) -> tuple[float, _Floats]:
    """Returns the loss, and the probability that an alignment takes each class in each frame."""
    occupancy = np.zeros_like(log_probs)
    if len(log_probs) == 0:
        return (np.inf if len(target) else 0.0), occupancy
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    emission = log_probs[:, states]
    if not (emission < np.inf).all():
        return np.nan, occupancy

    alpha = _ctc_arrivals(emission, states) + emission
    beta = _ctc_arrivals(emission[::-1, ::-1], states[::-1])[::-1, ::-1]
    # Every frame's total is the target's probability. Taking each frame's own cancels rounding.
    totals = np.logaddexp.reduce(alpha + beta, axis=1, keepdims=True)
    np.add.at(occupancy.T, states, np.exp(alpha + beta - totals).T)
    return -totals[-1, 0], occupancy


def _ctc_arrivals(emission: _Floats, states: _Integers) -> _Floats:
    """The log-probability of reaching each state in each frame, before that frame's emission."""
    may_skip = states[2:] != states[:-2]
    arrivals = np.full(emission.shape, -np.inf)
    arrivals[0, :2] = 0.0
    for t in range(1, len(emission)):
        before, now = arrivals[t - 1] + emission[t - 1], arrivals[t]
        now[:] = before
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], np.where(may_skip, before[:-2], -np.inf))
    return arrivals


@np.errstate(invalid="ignore", over="ignore")
def _rnnt_lattice(
    log_probs: _Floats, target: _Integers, blank: int, fastemit_lambda: float, delay_penalty: float
) -> tuple[float, _Floats]:
    """Returns the loss, and the probability that an alignment takes each class at each (t, u)."""
    occupancy = np.zeros_like(log_probs)
    frames, labels = len(log_probs), len(target)
    if frames == 0:
        return (np.inf if labels else 0.0), occupancy
    earliness = (frames - 1) / 2 - np.arange(frames)[:, None]
    wait = log_probs[:, :, blank]
    emit = log_probs[:, np.arange(labels), target] + delay_penalty * earliness
    if not ((wait < np.inf).all() and (emit < np.inf).all()):
        return np.nan, occupancy

    alpha, beta = np.full((2, frames + 1, labels + 1), -np.inf)
    alpha[0, 0] = beta[frames, labels] = 0.0
    for t in range(frames):
        for u in range(labels):
            alpha[t, u + 1] = np.logaddexp(alpha[t, u + 1], alpha[t, u] + emit[t, u])
        alpha[t + 1] = alpha[t] + wait[t]
    for t in reversed(range(frames)):
        beta[t] = wait[t] + beta[t + 1]
        for u in reversed(range(labels)):
            beta[t, u] = np.logaddexp(beta[t, u], emit[t, u] + beta[t, u + 1])

    reached = alpha[:-1] - beta[0, 0]
    occupancy[:, :, blank] = np.exp(reached + wait + beta[1:])
    emitted = np.exp(reached[:, :-1] + emit + beta[:-1, 1:])
    occupancy[:, np.arange(labels), target] = (1 + fastemit_lambda) * emitted
    return -beta[0, 0], occupancy


@np.errstate(invalid="ignore", over="ignore")
def _tdt_lattice(
    wait: _Floats, emit: _Floats, jumps: _Floats, durations: Sequence[int]
) -> tuple[float, _Floats, _Floats]:
    """Returns the loss, and the occupancy of the blank and the label arcs, by (t, u, duration)."""
    frames, labels = emit.shape
    occupancy = np.zeros((2, *jumps.shape))
    if frames == 0:
        return (np.inf if labels else 0.0), occupancy[0], occupancy[1]
    if not all((scores < np.inf).all() for scores in (wait, emit, jumps)):
        return np.nan, occupancy[0], occupancy[1]

    arcs = []  # In the order of their sources.
    for t, u, i in np.ndindex(jumps.shape):
        end = t + durations[i]
        if t < end <= frames:
            arcs.append(((t, u), (end, u), wait[t, u] + jumps[t, u, i], (0, t, u, i)))
        if end < frames and u < labels:
            arcs.append(((t, u), (end, u + 1), emit[t, u] + jumps[t, u, i], (1, t, u, i)))
    alpha, beta = np.full((2, frames + 1, labels + 1), -np.inf)
    alpha[0, 0] = beta[frames, labels] = 0.0
    for source, goal, score, _ in arcs:
        alpha[goal] = np.logaddexp(alpha[goal], alpha[source] + score)
    for source, goal, score, place in reversed(arcs):
        beta[source] = np.logaddexp(beta[source], score + beta[goal])
        occupancy[place] = np.exp(alpha[source] + score + beta[goal] - alpha[frames, labels])
    return -beta[0, 0], occupancy[0], occupancy[1]


@np.errstate(invalid="ignore", over="ignore")
def _log_probs(scores: _Floats, from_logits: bool) -> _Floats:
    if not from_logits:
        return scores
    # The two floors leave a row that is masked throughout at -inf.
    gaps = scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float64).min)
    return np.asarray(gaps - np.log(np.maximum(np.exp(gaps).sum(axis=-1, keepdims=True), 1.0)))


def _gradient(loss: float, log_probs: _Floats, occupancy: _Floats, from_logits: bool) -> _Floats:
    if not np.isfinite(loss):
        return np.full_like(log_probs, np.nan if np.isnan(loss) else 0.0)
    if not from_logits:
        return -occupancy
    return np.asarray(np.exp(log_probs) * occupancy.sum(axis=-1, keepdims=True) - occupancy)


def _samples(
    batch: _Floats, targets: Any, input_lengths: Any, target_lengths: Any
) -> list[tuple[int, _Integers]]:
    """Each sample's frame count and labels, from padded, flat or listed targets."""
    if input_lengths is None:
        input_lengths = [batch.shape[1]] * len(batch)
    if target_lengths is None:
        target_lengths = [len(target) for target in targets]
    lengths = np.asarray(target_lengths, dtype=np.int64)
    if len(targets) == 0 or np.ndim(targets[0]) == 0:
        targets = np.split(np.asarray(targets), np.cumsum(lengths)[:-1])
    return [
        (int(input_lengths[n]), np.asarray(targets[n][: lengths[n]]).astype(np.int64))
        for n in range(len(batch))
    ]
