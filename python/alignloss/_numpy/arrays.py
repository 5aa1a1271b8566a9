"""NumPy scores and gradients, as the batch-major views with contiguous rows that the core reads."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _binding
from .labels import Labels, refuse_masked, target_shape

Array = NDArray[Any]


def as_scores(scores: ArrayLike, axes: str, targets: Any = None) -> Array:
    """`scores` with one dimension for each letter of `axes`, copied only if its rows need it.

    Before that, it refuses a batch whose size, with these `targets`, is past the limits.
    """
    refuse_masked("scores", scores)
    array = np.asarray(scores)
    _dtype_code(array.dtype)
    if array.ndim != len(axes):
        raise ValueError(f"scores has shape {array.shape}, but must be ({', '.join(axes)})")
    _binding.check_sizes(batch_major(array, axes).shape, target_shape(targets))
    if has_plain_rows(array):
        return array
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def as_ctc_scores(scores: ArrayLike, layout: str, targets: Any = None) -> Array:
    if layout not in ("TNC", "NTC"):
        raise ValueError(f"layout is {layout!r}, but must be 'TNC' or 'NTC'")
    return as_scores(scores, layout, targets)


def batch_major(array: Array, layout: str) -> Array:
    return array.swapaxes(0, 1) if layout == "TNC" else array


def has_plain_rows(array: Array) -> bool:
    is_contiguous = array.shape[-1] == 1 or array.strides[-1] == array.itemsize
    return bool(is_contiguous and array.flags.aligned and array.dtype.isnative)


def element_strides(array: Array) -> list[int]:
    size = array.itemsize
    return [stride // size for stride in array.strides]


def real_type(scores: Array) -> type[np.floating[Any]]:
    return np.float64 if scores.itemsize == 8 else np.float32


def new_workspace(size: int) -> Array:
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise MemoryError(
            f"alignloss needs {size / 2**20:,.0f} MiB of workspace for this batch"
        ) from None


def check_out(out: Array, scores: Array) -> None:
    if not isinstance(out, np.ndarray):
        raise ValueError(f"out is a {type(out).__name__}, but must be a NumPy array")
    refuse_masked("out", out)
    if out.shape != scores.shape or out.dtype.type != scores.dtype.type:
        raise ValueError(
            f"out is {out.dtype} {out.shape}, but must be {scores.dtype} {scores.shape} like scores"
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if _overlaps_itself(out):
        raise ValueError(f"out overlaps itself, with strides {out.strides}")


def _overlaps_itself(array: Array) -> bool:
    # Two elements that share memory can move together to index 0 of the first axis that differs.
    while array.ndim and not array.flags.forc:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0]
    return False


def can_write_directly(out: Array, scores: Array) -> bool:
    """Whether the core may fill `out` while it reads `scores`."""
    if not has_plain_rows(out):
        return False
    if not np.may_share_memory(out, scores):
        return True
    return out.ctypes.data == scores.ctypes.data and out.strides == scores.strides


def describe(
    kind: int, scores: Array, labels: Labels, blank: int, **options: Any
) -> _binding.Problem:
    """The problem for batch-major `scores`. The caller keeps `scores` and `labels` alive."""
    return _binding.Problem(
        kind=kind,
        dtype=_dtype_code(scores.dtype),
        shape=options.pop("shape", scores.shape),
        scores=scores,
        strides=element_strides(scores),
        blank=blank,
        **labels.describe(),
        **options,
    )


@functools.cache
def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _binding.DTYPES:
        raise ValueError(f"scores has type {dtype}, but must be {' or '.join(_binding.DTYPES)}")
    return _binding.DTYPES[dtype.name]
