"""Text-to-speech's monotonic alignment search."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _binding
from .._warnings import warn_once
from . import arrays
from .align import frame_paths
from .arrays import Array
from .labels import Labels, refuse_masked


def maximum_path(value: ArrayLike, mask: ArrayLike, *, layout: str = "NLT") -> Array:
    """The monotonic alignment of tokens to frames with the largest sum of `value`.

    Each frame takes one token, from the first token in the first frame to the last in the last, and
    the next frame stays or moves on by one. See Kim et al. (2020), "Glow-TTS". Of equally good
    paths it gives the one that moves on earliest. Sums are float32, or float64 for float64.

    Args:
        value: (N, L, T): the score of each of L tokens in each of T frames.
        mask: Shaped like `value`. For each sample, a rectangle of ones over its tokens and frames.
        layout: "NTL" if frames come before tokens, as in VITS.

    Returns:
        An array shaped and typed like `value`, with 1 on the path and 0 elsewhere. A sample with no
        path gets only zeros, and one whose scores hold NaN or `+inf` gets NaN.

    Examples:
        >>> import numpy as np, alignloss
        >>> value = np.array([[[1.0, 1, 0], [0, 0, 1]]])
        >>> alignloss.maximum_path(value, np.ones_like(value))
        array([[[1., 1., 0.],
                [0., 0., 1.]]])
    """
    return search(value, mask, layout)


def check_shapes(value: Any, mask: Any, layout: str, error: type[Exception] = ValueError) -> None:
    if layout not in ("NLT", "NTL"):
        raise error(f"layout is {layout!r}, but must be 'NLT' or 'NTL'")
    if value.ndim != 3 or value.shape != mask.shape:
        raise error(
            f"value and mask have shapes {tuple(value.shape)} and {tuple(mask.shape)}, "
            f"but must both be ({', '.join(layout)})"
        )


def search(value: ArrayLike, mask: ArrayLike, layout: str, threads: int = 0) -> Array:
    refuse_masked("value", value)
    refuse_masked("mask", mask)
    value, mask = np.asarray(value), np.asarray(mask)
    check_shapes(value, mask, layout)
    if value.dtype.name not in _binding.DTYPES:
        raise ValueError(
            f"value has type {value.dtype}, but must be {' or '.join(_binding.DTYPES)}"
        )
    if value.size == 0:
        return np.zeros(value.shape, value.dtype)
    _binding.check_sizes((*value.shape, 1), ())
    if not (arrays.has_plain_rows(value) or arrays.has_plain_rows(value.swapaxes(1, 2))):
        value = np.array(value, value.dtype.newbyteorder("="), order="C")
    axes = (0, 2, 1) if layout == "NLT" else (0, 1, 2)
    frames, tokens = _rectangles(mask.transpose(axes))
    nodes = value.transpose(axes)[..., None]
    labels = Labels.of_lengths(nodes.shape, frames, np.maximum(tokens - 1, 0))
    problem = arrays.describe(_binding.MONOTONIC, nodes, labels, 0, threads=threads)
    path, _, totals = frame_paths(problem, nodes)

    result = np.zeros(value.shape, value.dtype)
    by_frame = result.transpose(axes)
    samples, places = np.nonzero(path >= 0)
    by_frame[samples, places, path[samples, places]] = 1
    for n in np.flatnonzero(~np.isfinite(totals) & (frames > 0)):
        if np.isnan(totals[n]):
            by_frame[n, : frames[n], : tokens[n]] = np.nan
        else:
            warn_once(
                "maximum_path",
                f"maximum_path gives only zeros for sample {n}, as its {tokens[n]} tokens have no "
                f"path through its {frames[n]} frames.",
            )
    return result


def _rectangles(mask: Array) -> tuple[Array, Array]:
    """Each sample's rows and columns."""
    rows, columns = np.count_nonzero(mask[:, :, 0], 1), np.count_nonzero(mask[:, 0], 1)
    for n, (sample, height, width) in enumerate(zip(mask, rows, columns)):
        outside = (sample[height:], sample[:height, width:])
        # Both reductions are vectorised, unlike `all` and `any`.
        if not sample[:height, :width].min(initial=1) > 0 or any(x.max(initial=0) for x in outside):
            raise ValueError(
                f"mask: sample {n} is not a rectangle of ones from its first token and frame"
            )
    return rows, columns
