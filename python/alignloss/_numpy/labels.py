"""Targets and lengths, from any form that users give to the arrays that the core reads.

Types and shapes are checked here; values are checked by the core.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .. import _binding

Integers = NDArray[np.signedinteger[Any]]

_CORE_TYPES = (np.dtype(np.int64), np.dtype(np.int32))


class Labels:
    """The targets and lengths for scores of a batch-major `shape`. Keeps its arrays alive."""

    def __init__(
        self,
        shape: Sequence[int],
        targets: Any,
        input_lengths: Any,
        target_lengths: Any,
        input_name: str = "input_lengths",
    ) -> None:
        samples, self._input_name = shape[0], input_name
        self.input_lengths = as_lengths(input_name, input_lengths, samples, frames=shape[1])
        self.target_lengths = as_lengths("target_lengths", target_lengths, samples)
        if isinstance(targets, (list, tuple)) and (np.ndim(targets[0]) if targets else not samples):
            targets = self._pad(targets, samples)
        labels = _as_numbers("targets", targets)
        check_target_shape(labels.shape, samples, has_lengths=self.target_lengths is not None)
        if labels.dtype not in _CORE_TYPES and labels.ndim == 2 and self.target_lengths is not None:
            labels = np.where(np.arange(labels.shape[1]) < self.target_lengths[:, None], labels, 0)
        flat_lengths = self.target_lengths if labels.ndim == 1 else None
        self.targets = _as_integers("targets", labels, flat_lengths)

    @classmethod
    def of_lengths(cls, shape: Sequence[int], input_lengths: Any, target_lengths: Any) -> Labels:
        """For a lattice whose targets are never read."""
        targets = np.empty((shape[0], max(shape[2] - 1, 0)), np.int32)
        return cls(shape, targets, input_lengths, target_lengths)

    def describe(self) -> dict[str, Any]:
        """Arguments for `_binding.Problem`."""
        if self.targets.ndim == 1 and self.target_lengths is not None:
            count = len(self.targets)
            longest = min(int(self.target_lengths.max(initial=0)), count)
        else:
            count, longest = None, self.targets.shape[1]
        return {
            "targets": _locate(self.targets, b"targets"),
            "input_lengths": _locate(self.input_lengths, self._input_name.encode()),
            "target_lengths": _locate(self.target_lengths, b"target_lengths"),
            "max_target_length": longest,
            "flat_target_count": count,
        }

    def rows(self) -> list[Integers]:
        """Each sample's labels, once the core has found the lengths right."""
        if self.target_lengths is None:
            return list(self.targets)
        if self.targets.ndim == 1:
            return np.split(self.targets, np.cumsum(self.target_lengths))[:-1]
        return [row[:count] for row, count in zip(self.targets, self.target_lengths)]

    def _pad(self, sequences: Any, samples: int) -> NDArray[Any]:
        rows = [_as_numbers("targets", sequence) for sequence in sequences]
        if len(rows) != samples:
            raise ValueError(f"targets has {len(rows)} sequences, but the batch has {samples}")
        for n, row in enumerate(rows):
            if row.ndim != 1:
                raise ValueError(f"targets: sample {n} has shape {row.shape}, not one dimension")
            if self.target_lengths is not None and self.target_lengths[n] > len(row):
                raise ValueError(
                    f"target_lengths: sample {n} has length {self.target_lengths[n]}, "
                    f"but its target has {len(row)} labels"
                )
        if self.target_lengths is None:
            self.target_lengths = np.array([len(row) for row in rows], dtype=np.int64)
        dtype = np.result_type(np.int64, *{row.dtype for row in rows if len(row)})
        padded = np.zeros((samples, max(map(len, rows), default=0)), dtype)
        for n, row in enumerate(rows):
            padded[n, : len(row)] = row
        return padded


class InputIndices:
    """Names each target's input, for CTC scores of a batch-major `shape`.

    Attributes:
        shape: That of the batch as the core counts it, with one sample for each target.
        options: For `_binding.Problem`.
    """

    def __init__(self, shape: Sequence[int], input_indices: Any) -> None:
        self._inputs, self._frames, classes = shape
        if isinstance(input_indices, range) or hasattr(input_indices, "shape"):
            sizes = getattr(input_indices, "shape", None) or (len(input_indices),)
            _binding.check_sizes((math.prod(sizes), self._frames, 1), ())
        array = _as_numbers("input_indices", input_indices)
        if array.ndim != 1:
            raise ValueError(f"input_indices has shape {array.shape}, but must be (M,)")
        self.indices = _as_integers("input_indices", array)
        for m in np.flatnonzero((self.indices < 0) | (self.indices >= self._inputs))[:1]:
            raise ValueError(
                f"input_indices: target {m} names input {self.indices[m]}, but the scores hold "
                f"{self._inputs} inputs"
            )
        self.shape = (len(array), self._frames, classes)
        self.options = {"inputs": self._inputs, "input_indices": self.indices.tolist()}

    def lengths_by_target(self, input_lengths: Any) -> Integers | None:
        lengths = as_lengths("input_lengths", input_lengths, self._inputs, self._frames)
        if lengths is None:
            return None
        for n in np.flatnonzero((lengths < 0) | (lengths > self._frames))[:1]:
            raise ValueError(
                f"input_lengths: sample {n} has length {lengths[n]}, but must be from 0 to the "
                f"{self._frames} frames given"
            )
        return lengths[self.indices]


def check_target_shape(shape: tuple[int, ...], samples: int, *, has_lengths: bool) -> None:
    if len(shape) == 1 and not has_lengths:
        raise ValueError(f"targets has the flat shape {shape}, which needs target_lengths")
    if len(shape) != 1 and (len(shape) != 2 or shape[0] != samples):
        raise ValueError(f"targets has shape {shape}, but must be ({samples}, L) or flat")


def check_length_shape(name: str, shape: tuple[int, ...], samples: int) -> None:
    if shape != (samples,):
        raise ValueError(f"{name} has shape {shape}, but the batch needs ({samples},)")


def as_lengths(name: str, lengths: Any, samples: int, frames: int = 0) -> Integers | None:
    if lengths is None:
        return None
    if isinstance(lengths, range):
        check_length_shape(name, (len(lengths),), samples)
    array = _as_numbers(name, lengths)
    check_length_shape(name, array.shape, samples)
    refuse_shares(name, array, frames)
    return _as_integers(name, array)


def refuse_shares(name: str, lengths: Any, frames: int) -> None:
    """A share of 1 would otherwise be read as one frame."""
    if frames > 1 and lengths.dtype.kind == "f" and 0 < lengths.max(initial=0) <= 1:
        raise ValueError(
            f"{name} is floating point and at most 1 throughout, like SpeechBrain's relative "
            "lengths, but must count frames. Multiply shares by the number of frames and round "
            "them, and pass integers"
        )


def target_shape(targets: Any) -> tuple[int, ...]:
    """That of the array which they would become, found without making it."""
    if not isinstance(targets, (list, tuple, range)):
        return tuple(getattr(targets, "shape", ()))
    try:
        return len(targets), max(map(len, cast(Any, targets)), default=0)
    except TypeError:
        return (len(targets),)


def refuse_masked(name: str, values: Any) -> None:
    """`np.asarray` would drop the mask, also of the arrays in a list."""
    if isinstance(values, (list, tuple)):
        for value in values if values and not np.isscalar(values[0]) else ():
            refuse_masked(name, value)
    elif type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        raise ValueError(f"{name} is a masked array, whose mask would be ignored. Use .filled()")


def _as_numbers(name: str, values: Any) -> NDArray[Any]:
    refuse_masked(name, values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} has type {array.dtype}, but must hold whole numbers")
    return array


def _as_integers(name: str, array: NDArray[Any], flat_lengths: Integers | None = None) -> Integers:
    if array.dtype in _CORE_TYPES:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64, order="C")
    changed = (integers != array) | ((integers < 0) != (array < 0))
    if changed.any():
        index = tuple(np.argwhere(changed)[0])
        sample = index[0]
        if flat_lengths is not None:
            sample = np.searchsorted(np.cumsum(flat_lengths), index[0], side="right")
        raise ValueError(
            f"{name}: sample {sample} has the value {array[index]}, "
            "which is not a whole number within 64 bits"
        )
    return integers


def _locate(array: Integers | None, name: bytes) -> tuple[Integers | int, int, bytes]:
    return (0, 8, name) if array is None else (array, array.itemsize, name)
