"""Why a CTC loss is infinite or NaN, in the caller's terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import arrays
from .arrays import Array
from .labels import check_length_shape, check_target_shape, refuse_shares
from .losses import ctc_loss

_MOST_LISTED = 5


@dataclasses.dataclass(frozen=True)
class Finding:
    """All that is wrong with one sample, or with the whole batch where `sample` is None."""

    sample: int | None
    causes: tuple[str, ...]

    def __str__(self) -> str:
        subject = "the batch" if self.sample is None else f"sample {self.sample}"
        return f"{subject} {'; '.join(self.causes)}"


def ctc_diagnose(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    wildcard: int | None = None,
) -> list[Finding]:
    """A finding for each sample that has no finite loss, or a bad label or length.

    The arguments are those of `ctc_loss`, and may be PyTorch tensors. A finding has the index
    `.sample`, and its `str()` gives the causes. Arrays of the wrong shape raise `ValueError`.

    Examples:
        >>> import numpy as np, alignloss
        >>> print(*alignloss.ctc_diagnose(np.zeros((3, 1, 2)), [[1, 1, 1]]))  # (T, N, C)
        sample 0 needs 5 frames (3 labels and 2 repeats) but has 3
    """
    targets = _from_tensors(targets)
    batch = arrays.batch_major(arrays.as_ctc_scores(_from_tensors(scores), layout, targets), layout)
    samples, frames, classes = batch.shape
    options: dict[str, Any] = {"blank": blank, "from_logits": from_logits, "wildcard": wildcard}
    ctc_loss(batch[:0], [], layout="NTC", **options)  # Raises for a bad option.
    options["blank"] %= classes

    findings = []
    frame_counts = _lengths("input_lengths", input_lengths, samples)
    label_counts = _lengths("target_lengths", target_lengths, samples)
    rows = _rows(targets, samples, has_lengths=label_counts is not None)
    if not isinstance(rows, list):
        assert label_counts is not None
        rows, cause = _split(rows, label_counts)
        if cause:
            findings.append(Finding(None, (cause,)))

    try:
        refuse_shares("input_lengths", np.asarray(frame_counts), frames)
    except ValueError:
        cause = (
            "has input lengths that are all at most 1: relative lengths must be scaled and rounded"
        )
        return [*findings, Finding(None, (cause,))]

    for n in _suspects(batch, (targets, frame_counts, label_counts), options):
        sample, target = batch[n], rows[n]
        frame_count = frames if frame_counts is None else frame_counts[n]
        label_count = len(target) if label_counts is None else label_counts[n]
        input_fault = _length_fault("input", frame_count, frames, "frames in the scores")
        target_fault = _length_fault("target", label_count, len(target), "labels in its target")
        # With a bad length we cannot tell data from padding, which may hold anything.
        sample = sample[: 0 if input_fault else int(frame_count)]
        target = target[: 0 if target_fault else int(label_count)]
        causes = [fault for fault in (input_fault, target_fault) if fault]
        causes += _label_faults(target, classes, options["blank"], wildcard)
        is_valid = not causes
        if is_valid and np.isfinite(ctc_loss(sample[:, None], [target], **options)[0]):
            continue
        if not input_fault:
            causes += _shortage(target, len(sample))
        causes += _bad_scores(sample, target, options["blank"], from_logits)
        causes = causes or [_obstacle(sample, target.astype(np.int64), options["blank"])]
        findings.append(Finding(n, tuple(causes)))
    return findings


def _suspects(batch: Array, labels: tuple[Any, Any, Any], options: dict[str, Any]) -> Iterable[int]:
    """The samples with no finite loss, or all if the loss refuses the batch."""
    try:
        loss = ctc_loss(batch, *labels, layout="NTC", **options)
    except ValueError:
        return range(len(batch))
    return map(int, np.flatnonzero(~np.isfinite(loss)))


def _from_tensors(values: Any) -> Any:
    if isinstance(values, (list, tuple)):
        return [value if type(value) is int else _from_tensors(value) for value in values]
    if not hasattr(values, "detach"):
        return values
    is_narrow = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_narrow else values).numpy(force=True)


def _numbers(name: str, values: Any) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} has type {array.dtype}, but must hold whole numbers")
    return array


def _lengths(name: str, lengths: Any, samples: int) -> Array | None:
    if lengths is None:
        return None
    array = _numbers(name, _from_tensors(lengths))
    check_length_shape(name, array.shape, samples)
    return array


def _rows(targets: Any, samples: int, has_lengths: bool) -> list[Array] | Array:
    """A list with each sample's labels and padding, or the array if `targets` is flat."""
    if isinstance(targets, list) and (np.ndim(targets[0]) if targets else not samples):
        rows = [_numbers("targets", row) for row in targets]
        if len(rows) != samples or any(row.ndim != 1 for row in rows):
            raise ValueError(f"targets must hold {samples} sequences of labels, one per sample")
        return rows
    array = _numbers("targets", targets)
    check_target_shape(array.shape, samples, has_lengths=has_lengths)
    return array if array.ndim == 1 else list(array)


def _split(flat: Array, lengths: Array) -> tuple[list[Array], str]:
    """Each sample's part of flat targets, and what is wrong with the sum of their lengths."""
    counts = np.clip(np.nan_to_num(lengths.astype(np.float64)), 0, len(flat)).astype(np.int64)
    rows = np.split(flat, np.cumsum(counts))[:-1]
    if lengths.sum() == len(flat):
        return rows, ""
    return rows, (
        f"has target_lengths that sum to {lengths.sum()}, "
        f"but the flat targets hold {_count(len(flat), 'label')}"
    )


def _length_fault(kind: str, length: Any, most: int, of_what: str) -> str:
    if length != np.floor(length):
        hint = " (relative lengths must be scaled and rounded)" if 0 < length < 1 else ""
        return f"has {kind} length {length!s}, which is not a whole number{hint}"
    if length < 0:
        return f"has the negative {kind} length {length}"
    if length > most:
        return f"has {kind} length {length}, more than the {most} {of_what}"
    return ""


def _label_faults(target: Array, classes: int, blank: int, wildcard: int | None) -> Iterator[str]:
    is_whole = target == np.floor(target)
    too_high = is_whole & (target >= classes) & (target != wildcard)
    for is_bad, reason in (
        (~is_whole, "labels must be whole numbers"),
        (is_whole & (target < 0), "labels cannot be negative (is padding within its length?)"),
        (too_high, f"the {classes} classes run from 0 to {classes - 1}"),
        (target == blank, "that is the blank (is padding within its length?)"),
    ):
        if is_bad.any():
            places = [f"label {target[j]!s} at position {j}" for j in np.flatnonzero(is_bad)]
            yield f"has {_listed(places, 'and')}, but {reason}"


def _shortage(target: Array, frames: int) -> Iterator[str]:
    repeats = int((target[1:] == target[:-1]).sum())
    if len(target) + repeats > frames:
        parts = f"{_count(len(target), 'label')} and {_count(repeats, 'repeat')}"
        yield f"needs {_count(len(target) + repeats, 'frame')} ({parts}) but has {frames}"


def _bad_scores(sample: Array, target: Array, blank: int, from_logits: bool) -> Iterator[str]:
    is_read = from_logits | np.isin(np.arange(sample.shape[1]), [blank, *target])
    for name, is_bad in (("NaN", np.isnan(sample)), ("+inf", sample == np.inf)):
        is_bad &= is_read
        frames = np.flatnonzero(is_bad.any(axis=1))
        if len(frames):
            later = f" and in {_count(len(frames) - 1, 'later frame')}" if len(frames) > 1 else ""
            yield f"holds {name} in frame {frames[0]} (class {is_bad[frames[0]].argmax()}){later}"


def _obstacle(sample: Array, target: Array, blank: int) -> str:
    """Why a sample with enough frames, and no NaN, has no finite loss."""
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    is_masked = np.pad(sample == -np.inf, ((0, 0), (0, 1)))  # A wildcard never is.
    columns = np.minimum(states, sample.shape[1])

    def name(state: int) -> str:
        return f"label {states[state]} (position {state // 2})" if state % 2 else "the blank"

    always = [name(s) for s in range(1, len(states), 2) if is_masked[:, columns[s]].all()]
    if always:
        return f"needs {_listed(always, 'and')}, masked with -inf in every frame"

    may_skip = states[2:] != states[:-2]
    frames_needed = np.zeros(len(states), np.int64)  # After a frame in each state, to finish.
    for s in reversed(range(len(states) - 2)):
        frames_needed[s] = 1 + frames_needed[s + 1 + may_skip[s]]
    reached = np.arange(len(states)) == 0
    for t, row in enumerate(is_masked):
        options = reached.copy()
        options[1:] |= reached[:-1]
        options[2:] |= reached[:-2] & may_skip
        options &= frames_needed < len(sample) - t
        reached = options & ~row[columns]
        if not reached.any():
            if row[:-1].all():
                return f"has every class masked with -inf in frame {t}"
            names = list(dict.fromkeys(name(int(s)) for s in np.flatnonzero(options)))
            return f"needs {_listed(names, 'or')} in frame {t}, masked there with -inf"

    used = np.unique(states[states < sample.shape[1]])
    sizes = np.nan_to_num(np.abs(sample[:, used].astype(np.float64)), posinf=0.0)
    t, column = divmod(int(sizes.argmax()), sizes.shape[1])
    return (
        f"has a loss too large for {np.dtype(arrays.real_type(sample))}, from scores such as "
        f"{float(sample[t, used[column]]):.3g} in frame {t} (class {used[column]})"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(items: list[str], joiner: str) -> str:
    if len(items) > _MOST_LISTED:
        items = [*items[: _MOST_LISTED - 1], f"{len(items) - _MOST_LISTED + 1} more"]
    return f" {joiner} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
