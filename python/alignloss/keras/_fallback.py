"""Keras's own CTC loss, held to our meaning for the samples that it would get wrong.

It gives an ordinary loss for a label that is no class, and for a target with no alignment. Compiled
code cannot raise, so here a bad label or length gives its sample NaN, as it does in our kernels on
a GPU. Keras never sees such a sample.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops

_FINITE_MASK = -1e9  # Keras picks classes by multiplying with zeros and ones, so -inf gives NaN.


def ctc_loss(
    labels: Any,
    logits: Any,
    label_counts: Any,
    frame_counts: Any,
    blank: int,
    *,
    no_alignment: float,
) -> Any:
    _, frames, classes = ops.shape(logits)
    width, blank = ops.shape(labels)[1], blank % logits.shape[2] if blank < 0 else blank
    is_valid = _is_below(frame_counts, frames + 1) & _is_below(label_counts, width + 1)
    if keras.backend.is_float_dtype(frame_counts.dtype):  # Shares of the length are no lengths.
        is_valid &= ops.any(frame_counts > 1) | ops.equal(frame_counts, 0) | ops.less(frames, 2)
    label_counts, frame_counts = (ops.cast(x, "int32") for x in (label_counts, frame_counts))
    is_label = ops.arange(width)[None] < label_counts[:, None]
    is_valid &= ops.all(_is_below(labels, classes) | ~is_label, axis=1)
    labels = ops.where(is_label & is_valid[:, None], ops.cast(labels, "int32"), blank)

    logits = ops.cast(logits, keras.backend.result_type(logits.dtype, "float32"))
    is_frame = ops.arange(frames)[None] < frame_counts[:, None]
    has_path = _has_path(ops.not_equal(logits, -np.inf), is_frame, labels, label_counts, blank)
    is_computed = is_valid & has_path
    logits = ops.where(ops.equal(logits, -np.inf), _FINITE_MASK, logits)
    logits = ops.where((is_frame & is_computed[:, None])[..., None], logits, 0)
    label_counts = ops.where(is_computed, label_counts, 0)
    frame_counts = ops.where(is_computed, frame_counts, frames)
    loss = ops.ctc_loss(labels, logits, label_counts, frame_counts, blank)
    return ops.where(
        is_computed, loss, ops.cast(ops.where(is_valid, no_alignment, np.nan), loss.dtype)
    )


def _is_below(values: Any, limit: Any) -> Any:
    """Whether each is a whole number from 0 up to `limit`, which is left out."""
    whole = ops.cast(values, "int32")
    return ops.equal(ops.cast(whole, values.dtype), values) & (whole >= 0) & (whole < limit)


def _has_path(is_open: Any, is_frame: Any, labels: Any, label_counts: Any, blank: int) -> Any:
    """CTC's recursion with "or" for the sum. Position j is label j and the blank before it."""
    labels = ops.pad(labels, ((0, 0), (0, 1)), constant_values=blank)
    is_new = ops.not_equal(labels, ops.roll(labels, 1, axis=1))
    positions = ops.cumsum(ops.ones_like(labels), axis=1) - 1

    def before(on_label: Any) -> Any:
        return ops.roll(on_label, 1, axis=1) & (positions > 0)

    def advance(t: Any, reached: tuple[Any, Any]) -> tuple[Any, Any]:
        on_blank, on_label = reached
        row, is_used = ops.take(is_open, t, axis=1), ops.take(is_frame, t, axis=1)[:, None]
        to_blank = (on_blank | before(on_label)) & row[:, blank, None]
        to_label = on_label | on_blank | (before(on_label) & is_new)
        to_label &= ops.take_along_axis(row, labels, axis=1)
        return ops.where(is_used, to_blank, on_blank), ops.where(is_used, to_label, on_label)

    start = (ops.equal(positions, 0), positions < 0)
    on_blank, on_label = ops.fori_loop(0, ops.shape(is_open)[1], advance, start)
    return ops.any((on_blank | before(on_label)) & ops.equal(positions, label_counts[:, None]), 1)
