"""Drop-ins for Keras 3's CTC loss, on its PyTorch, JAX and TensorFlow backends.

Importing this module registers its classes, which a saved model that uses them needs to load.
"""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import numpy as np

from .. import _frameworks

with _frameworks.required("keras"):
    import keras
    from keras import ops

    from . import _fallback

__all__ = ["CTC", "ctc_loss"]


def ctc_loss(
    target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0
) -> Any:
    """Replaces `keras.ops.ctc_loss`. Where our kernels cannot run, it warns and calls that.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        target: Padded labels, (N, L).
        output: Logits, (N, T, C).
        target_length: (N,).
        output_length: (N,).
        mask_index: The blank. Negative counts from the end. As in Keras, a label may be the blank.

    Returns:
        (N,) in float32, or in float64 for float64 logits.

    Examples:
        >>> import keras, alignloss.keras
        >>> target, output = keras.ops.array([[1]]), keras.ops.zeros((1, 3, 2))
        >>> lengths = keras.ops.array([1]), keras.ops.array([3])
        >>> round(float(alignloss.keras.ctc_loss(target, output, *lengths)[0]), 4)
        0.2877
    """
    arrays = (target, output, target_length, output_length)
    _check_arrays(
        target=target, output=output, target_length=target_length, output_length=output_length
    )
    operation = CTCOperation(mask_index)
    is_symbolic = any(isinstance(array, keras.KerasTensor) for array in arrays)
    return operation(*arrays) if is_symbolic else operation.call(*arrays)


@keras.saving.register_keras_serializable("alignloss")
class CTC(keras.losses.CTC):
    """Replaces `keras.losses.CTC`. Class 0 is the blank and pads the labels; all frames count.

    It takes padded labels (N, L), and logits (N, T, C).

    Examples:
        >>> import keras, alignloss.keras
        >>> target, output = keras.ops.array([[1]]), keras.ops.zeros((1, 3, 2))
        >>> round(float(alignloss.keras.CTC()(target, output)), 4)
        0.2877
    """

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        _check_arrays(y_true=y_true, y_pred=y_pred)
        return ops.cast(super().__call__(y_true, y_pred, sample_weight), super().dtype)

    @property
    def dtype(self) -> Any:
        """Keras converts the labels to this type, and half precision would round them."""
        return keras.backend.result_type(super().dtype, "float32")

    def call(self, y_true: Any, y_pred: Any) -> Any:
        for name, array, form in (("y_true", y_true, "NL"), ("y_pred", y_pred, "NTC")):
            if len(array.shape) != len(form):
                shape = tuple(array.shape)
                raise ValueError(f"{name} has shape {shape}, but must be ({', '.join(form)})")
        label_counts = ops.count_nonzero(y_true, axis=-1)
        frame_counts = ops.zeros_like(label_counts) + ops.shape(y_pred)[1]
        return _loss(y_true, y_pred, label_counts, frame_counts, 0)


@keras.saving.register_keras_serializable("alignloss")
class CTCOperation(keras.Operation):
    """The node that `ctc_loss` adds to a functional model. Saved models store its name."""

    def __init__(self, mask_index: int = 0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.mask_index = mask_index

    def call(self, *arrays: Any) -> Any:
        return _loss(*map(ops.convert_to_tensor, arrays), self.mask_index)

    def compute_output_spec(self, *arrays: Any) -> Any:
        stock = ops.ctc_loss(*arrays, self.mask_index)
        return keras.KerasTensor(stock.shape, stock.dtype)


def _check_arrays(**arrays: Any) -> None:
    for name, array in arrays.items():
        if objection := _frameworks.objection_to_array(name, array):
            raise ValueError(objection)


def _on_torch(labels: Any, logits: Any, label_counts: Any, frame_counts: Any, blank: int) -> Any:
    from ..torch._core.devices import is_served
    from ..torch._ctc import ctc_loss_with_blank_labels

    if not (logits.is_meta or is_served(logits)):
        return f"its kernels cannot run on {logits.device}"
    arguments = ((labels, frame_counts, label_counts), blank, "none", False)
    return ctc_loss_with_blank_labels(logits.transpose(0, 1), *arguments, from_logits=True)


def _on_jax(labels: Any, logits: Any, label_counts: Any, frame_counts: Any, blank: int) -> Any:
    if obstacle := _front_end._obstacle_on_default_device():
        return obstacle
    return _front_end._ctc_loss_of_lengths(logits, frame_counts, labels, label_counts, blank)


def _on_tensorflow(
    labels: Any, logits: Any, label_counts: Any, frame_counts: Any, blank: int
) -> Any:
    if _front_end._is_under_xla():
        return "XLA cannot compile its op. Pass jit_compile=False to Model.compile"
    return _front_end._batch_major_ctc(labels, logits, label_counts, frame_counts, blank)


def _loss(*arguments: Any) -> Any:
    result = _on_backend(*arguments)
    if isinstance(result, str):
        warnings.warn(
            f"Keras's own CTC loss runs in place of alignloss's, as {result}.", stacklevel=2
        )
        return _fallback.ctc_loss(*arguments, no_alignment=1e5 if _backend == "jax" else np.inf)
    return result


# Each gives the loss, or the reason why it cannot.
_BACKENDS = {"torch": _on_torch, "jax": _on_jax, "tensorflow": _on_tensorflow}
_backend = keras.config.backend()
if _backend not in _BACKENDS:
    raise ImportError(
        f"alignloss.keras does not serve Keras's {_backend} backend: "
        "set KERAS_BACKEND to torch, jax or tensorflow"
    )
_on_backend = _BACKENDS[_backend]
_front_end = importlib.import_module(f"alignloss.{_backend}")
