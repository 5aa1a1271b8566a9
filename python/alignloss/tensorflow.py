"""Drop-ins for TensorFlow's CTC losses, and a transducer loss in their style.

Importing this module registers the ops, which a SavedModel that uses them needs before it loads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from . import _frameworks, _libraries

with _frameworks.required("tensorflow"):
    import tensorflow as tf

__all__ = ["ctc_loss", "ctc_loss_v1", "rnnt_loss"]

_LIBRARY = _libraries.path("tensorflow")
_ops = tf.load_op_library(str(_LIBRARY))

_SCORE_TYPES = (tf.float32, tf.float64, tf.float16, tf.bfloat16)
_NUMBER_TYPES = (tf.int32, tf.int64, tf.float32, tf.float64)


# These keep OpError's constructor, by which AutoGraph and Keras raise them again.
class _InputError(tf.errors.InvalidArgumentError, ValueError):
    """Code written for TensorFlow may catch either base."""


class _InputTypeError(_InputError, TypeError):
    pass


def ctc_loss(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    logits_time_major: bool = True,
    unique: Any = None,
    blank_index: int | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Replaces `tf.nn.ctc_loss`.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        labels: Padded (N, L), or a `tf.SparseTensor`.
        logits: (T, N, C), or (N, T, C) without `logits_time_major`.
        label_length: (N,). Sparse labels carry their own lengths, and this is ignored.
        logit_length: (N,).
        unique: Ignored. It only speeds up TensorFlow's own kernel.
        blank_index: Negative counts from the end. By default 0, but sparse labels require it.

    Returns:
        (N,) in the type of `logits`; `inf` where there is no alignment. Sparse labels that
        outnumber their frames raise `tf.errors.InvalidArgumentError`.

    Examples:
        >>> import tensorflow as tf, alignloss.tensorflow
        >>> loss = alignloss.tensorflow.ctc_loss([[1]], tf.zeros((3, 1, 2)), [1], [3])
        >>> round(float(loss[0]), 4)
        0.2877
    """
    with tf.name_scope(name or "ctc_loss"):
        logit_length = _as_numbers("logit_length", logit_length)
        if isinstance(labels, tf.SparseTensor):
            if blank_index is None:
                raise _InputError(
                    None, None, "blank_index must be given when labels is a SparseTensor"
                )
            labels, label_length, _ = _pad_sparse(labels, logit_length)
        blank_index = 0 if blank_index is None else blank_index
        arguments = (labels, logits, label_length, logit_length, blank_index)
        return _ctc(*arguments, time_major=bool(logits_time_major))


def ctc_loss_v1(
    labels: tf.SparseTensor,
    inputs: Any = None,
    sequence_length: Any = None,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: bool = True,
    ignore_longer_outputs_than_inputs: bool = False,
    time_major: bool = True,
    logits: Any = None,
) -> tf.Tensor:
    """Replaces `tf.compat.v1.nn.ctc_loss`. The blank is the last class.

    `labels` is a sparse (N, L), and `sequence_length` and the result are (N,).
    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        inputs: Logits (T, N, C), or (N, T, C) without `time_major`. `logits` is another name.
        preprocess_collapse_repeated: First merge each run of equal labels into one.
        ctc_merge_repeated: If false, each non-blank frame emits a label, and repeated labels need
            no blank between them.
        ignore_longer_outputs_than_inputs: A sample with more labels than frames costs 0 and has no
            gradient. Otherwise it raises `tf.errors.InvalidArgumentError`.

    Examples:
        >>> import tensorflow as tf, alignloss.tensorflow
        >>> labels = tf.SparseTensor([[0, 0]], [0], [1, 1])
        >>> loss = alignloss.tensorflow.ctc_loss_v1(labels, tf.zeros((3, 1, 2)), [3])
        >>> round(float(loss[0]), 4)
        0.2877
    """
    if not isinstance(labels, (tf.SparseTensor, tf.compat.v1.SparseTensorValue)):
        message = f"labels must be a SparseTensor, not {type(labels).__name__}"
        raise _InputTypeError(None, None, message)
    if (inputs is None) == (logits is None):
        message = "give either inputs or logits, which are two names for one argument"
        raise _InputError(None, None, message)
    with tf.name_scope("ctc_loss"):
        sequence_length = _as_numbers("sequence_length", sequence_length)
        labels, label_length, too_long = _pad_sparse(
            labels,
            sequence_length,
            collapse_repeated=bool(preprocess_collapse_repeated),
            allow_too_long=bool(ignore_longer_outputs_than_inputs),
            length_name="sequence_length",
        )
        arguments = (labels, logits if inputs is None else inputs, label_length, sequence_length)
        loss = _ctc(
            *arguments,
            -1,
            time_major=bool(time_major),
            merge_repeated=bool(ctc_merge_repeated),
            length_name="sequence_length",
        )
        if not ignore_longer_outputs_than_inputs:
            return loss
        return tf.where(tf.ensure_shape(too_long, loss.shape), tf.zeros_like(loss), loss)


def rnnt_loss(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    *,
    blank_index: int = 0,
    fastemit_lambda: Any = 0.0,
    delay_penalty: Any = 0.0,
    name: str | None = None,
) -> tf.Tensor:
    """The transducer loss of each sample, from logits (N, T, U + 1, C).

    Labels and lengths are as in `ctc_loss`, but labels may outnumber frames. `fastemit_lambda` and
    `delay_penalty` are those of `alignloss.rnnt_loss`, and may be scalar tensors.

    See Graves (2012), "Sequence Transduction with Recurrent Neural Networks".

    Returns:
        (N,) in float32, or in float64 for float64 logits.

    Examples:
        >>> import tensorflow as tf, alignloss.tensorflow
        >>> loss = alignloss.tensorflow.rnnt_loss([[1]], tf.zeros((1, 2, 2, 2)), [1], [2])
        >>> round(float(loss[0]), 4)
        1.3863
    """
    with tf.name_scope(name or "rnnt_loss"):
        logit_length = _as_numbers("logit_length", logit_length)
        if isinstance(labels, tf.SparseTensor):
            labels, label_length, _ = _pad_sparse(labels, logit_length, allow_too_long=True)
        return _loss(
            _ops.alignloss_rnnt_loss,
            *(labels, _as_logits(logits, 4), label_length, logit_length, blank_index),
            fastemit_lambda=_as_float64(fastemit_lambda),
            delay_penalty=_as_float64(delay_penalty),
        )


def _batch_major_ctc(
    labels: Any, logits: Any, label_length: Any, logit_length: Any, blank: int
) -> tf.Tensor:
    """For Keras, whose loss is float32 or wider, and whose labels may be the blank."""
    arguments = (
        labels,
        _as_logits(logits, 3),
        label_length,
        _as_numbers("output_length", logit_length),
    )
    return _loss(
        _ops.alignloss_ctc_loss,
        *arguments,
        blank,
        time_major=False,
        allow_blank_labels=True,
        length_name="output_length",
    )


def _is_under_xla() -> bool:
    return not tf.executing_eagerly() and bool(tf.__internal__.get_enclosing_xla_context())


def _ctc(labels: Any, logits: Any, *lengths_and_blank: Any, **options: Any) -> tf.Tensor:
    logits = _as_logits(logits, 3)
    loss = _loss(_ops.alignloss_ctc_loss, labels, logits, *lengths_and_blank, **options)
    # As in stock: TensorFlow would refuse to add a float32 loss to a half-precision one.
    return loss if loss.dtype == logits.dtype else tf.cast(loss, logits.dtype)


def _loss(
    op: Callable[..., Any],
    labels: Any,
    logits: tf.Tensor,
    label_length: Any,
    logit_length: tf.Tensor,
    blank_index: int,
    **options: Any,
) -> tf.Tensor:
    if _is_under_xla():
        raise ValueError(
            "alignloss's losses are native ops that XLA cannot compile. Pass jit_compile=False to "
            "tf.function or Model.compile, or call the loss outside the compiled function."
        )
    loss, _ = _run(
        op,
        logits,
        _as_numbers("labels", labels),
        _as_numbers("label_length", label_length),
        logit_length,
        Tloss=tf.float64 if logits.dtype == tf.float64 else tf.float32,
        blank_index=operator.index(blank_index),
        **options,
    )
    if not tf.executing_eagerly():
        loss.set_shape([logits.shape[1 if options.get("time_major") else 0]])
    return loss


def _pad_sparse(labels: tf.SparseTensor, logit_length: tf.Tensor, **options: Any) -> Any:
    values = _as_numbers("labels", labels.values)
    return _run(_ops.alignloss_pad_sparse_labels, labels.indices, values, logit_length, **options)


def _run(op: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    try:
        return op(*inputs, **attributes)
    except tf.errors.InvalidArgumentError as error:
        raise _InputError(error.node_def, error.op, error.message) from None


def _as_tensor(name: str, values: Any) -> tf.Tensor:
    if isinstance(values, tf.Tensor):
        return values
    if values is None:
        raise _InputError(None, None, f"{name} is None, but is required here")
    if objection := _frameworks.objection_to_array(name, values):
        raise _InputError(None, None, objection)
    return tf.convert_to_tensor(values)


def _as_logits(logits: Any, rank: int) -> tf.Tensor:
    logits = _as_tensor("logits", logits)
    if logits.dtype not in _SCORE_TYPES:
        message = f"logits has type {logits.dtype.name}, but must be floating point"
        raise _InputTypeError(None, None, message)
    if logits.shape.rank not in (None, rank):
        message = f"logits has shape {logits.shape}, but must have {rank} dimensions"
        raise _InputError(None, None, message)
    return logits


def _as_numbers(name: str, values: Any) -> tf.Tensor:
    """Widens to a type that the ops take, and leaves checking the values to them."""
    values = _as_tensor(name, values)
    if values.dtype in _NUMBER_TYPES:
        return values
    if not (values.dtype.is_integer or values.dtype.is_floating):
        message = f"{name} has type {values.dtype.name}, but must hold whole numbers"
        raise _InputTypeError(None, None, message)
    return tf.cast(values, tf.int64 if values.dtype.is_integer else tf.float32)


def _as_float64(value: Any) -> tf.Tensor:
    # tf.cast alone would take a Python float through float32.
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def _register_gradient(name: str, gradient_op: Callable[..., Any], *attributes: str) -> None:
    @tf.RegisterGradient(name)
    def first(op: tf.Operation, loss_gradient: tf.Tensor, _: Any) -> list[tf.Tensor | None]:
        options = {attribute: op.get_attr(attribute) for attribute in attributes}
        gradient = gradient_op(*op.inputs, op.outputs[1], loss_gradient, **options)
        return [gradient] + [None] * (len(op.inputs) - 1)

    @tf.RegisterGradient(f"{name}Grad")
    def second(*_: Any) -> None:
        raise LookupError("alignloss's losses have no second derivative")


_register_gradient(
    "AlignlossCtcLoss",
    _ops.alignloss_ctc_loss_grad,
    "blank_index",
    "time_major",
    "merge_repeated",
    "allow_blank_labels",
)
_register_gradient("AlignlossRnntLoss", _ops.alignloss_rnnt_loss_grad, "blank_index")
tf.no_gradient("AlignlossPadSparseLabels")
