"""A drop-in for `optax.ctc_loss`, and transducer losses in its style.

Importing this module registers the handlers, which an exported program needs before it runs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _binding, _frameworks
from .._numpy.options import as_durations

with _frameworks.required("jax"):
    import jax
    import jax.numpy as jnp

    from . import _derivatives, _sharding
    from ._handler import BAD_LABEL, BAD_PADDING, SHARES, Batch, Loss

__all__ = ["ctc_loss", "rnnt_loss", "tdt_loss"]

_CTC_AXES, _TRANSDUCER_AXES = ("N", "T", "C"), ("N", "T", "U + 1", "C")
_LOG_EPSILON = -1e5


class _InputError(jax.errors.JaxRuntimeError, ValueError):
    """Bad input. Code written for Optax may catch either base."""


class _InputTypeError(_InputError, TypeError):
    pass


def ctc_loss(
    logits: jax.typing.ArrayLike,
    logit_paddings: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    label_paddings: jax.typing.ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: jax.typing.ArrayLike = _LOG_EPSILON,
) -> jax.Array:
    """Replaces `optax.ctc_loss`.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        logits: (N, T, C).
        logit_paddings: (N, T). 1 marks a frame to skip, which may lie anywhere, and 0 one to use.
        labels: (N, L).
        label_paddings: (N, L). Each row is zeros, then ones over its padding.
        blank_id: Negative counts from the end.
        log_epsilon: A sample with no alignment costs `-log_epsilon`, and has no gradient.

    Returns:
        (N,) in float32, or in float64 for float64 logits.

    Examples:
        >>> import jax.numpy as jnp, alignloss.jax
        >>> labels = (jnp.array([[1]]), jnp.zeros((1, 1)))  # And their paddings.
        >>> loss = alignloss.jax.ctc_loss(jnp.zeros((1, 3, 2)), jnp.zeros((1, 3)), *labels)
        >>> round(loss.item(), 4)
        0.2877
    """
    loss = Loss(_binding.CTC, _CTC_AXES, operator.index(blank_id))
    return _run(_of_paddings, loss, log_epsilon, logits, logit_paddings, labels, label_paddings)


def rnnt_loss(
    logits: jax.typing.ArrayLike,
    logit_paddings: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    label_paddings: jax.typing.ArrayLike,
    *,
    blank_id: int = 0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> jax.Array:
    """The transducer loss of each sample, from logits (N, T, U + 1, C).

    Paddings, labels and the result are as in `ctc_loss`, but no alignment costs `inf`.
    `fastemit_lambda` and `delay_penalty` are those of `alignloss.rnnt_loss`, and are static.

    See Graves (2012), "Sequence Transduction with Recurrent Neural Networks".

    Examples:
        >>> import jax.numpy as jnp, alignloss.jax
        >>> labels = (jnp.array([[1]]), jnp.zeros((1, 1)))  # And their paddings.
        >>> loss = alignloss.jax.rnnt_loss(jnp.zeros((1, 2, 2, 2)), jnp.zeros((1, 2)), *labels)
        >>> round(loss.item(), 4)
        1.3863
    """
    options = (("fastemit_lambda", float(fastemit_lambda)), ("delay_penalty", float(delay_penalty)))
    loss = Loss(_binding.RNNT, _TRANSDUCER_AXES, operator.index(blank_id), options)
    return _run(_of_paddings, loss, None, logits, logit_paddings, labels, label_paddings)


def tdt_loss(
    logits: jax.typing.ArrayLike,
    logit_paddings: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    label_paddings: jax.typing.ArrayLike,
    *,
    durations: Sequence[int],
    blank_id: int = 0,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> jax.Array:
    """The token-and-duration transducer's loss, from logits (N, T, U + 1, C + D).

    A row holds C tokens, among which `blank_id` counts, and then one score for each of `durations`.
    Those and `sigma` are as in `alignloss.tdt_loss`, and are static. The rest is as in `rnnt_loss`.

    See Xu et al. (2023), "Efficient Sequence Transduction by Jointly Predicting Tokens and
    Durations".

    Examples:
        >>> import jax.numpy as jnp, alignloss.jax
        >>> labels = (jnp.array([[1]]), jnp.zeros((1, 1)))  # And their paddings.
        >>> logits, paddings = jnp.zeros((1, 3, 2, 4 + 3)), jnp.zeros((1, 3))
        >>> options = {"durations": [0, 1, 2], "sigma": 0.05}
        >>> round(alignloss.jax.tdt_loss(logits, paddings, *labels, **options).item(), 4)
        4.1557
    """
    options = (
        ("durations", _whole_numbers("durations", durations)),
        ("sigma", float(sigma)),
        ("fastemit_lambda", float(fastemit_lambda)),
        ("delay_penalty", float(delay_penalty)),
    )
    loss = Loss(_binding.TDT, _TRANSDUCER_AXES, operator.index(blank_id), options)
    return _run(_of_paddings, loss, None, logits, logit_paddings, labels, label_paddings)


def _ctc_loss_of_lengths(
    logits: Any, logit_lengths: Any, labels: Any, label_lengths: Any, blank: int
) -> jax.Array:
    """For Keras, whose labels may be the blank."""
    options = (("allow_blank_labels", _binding.BLANK_LABELS_LIKE_OTHERS),)
    loss = Loss(_binding.CTC, _CTC_AXES, operator.index(blank), options, has_paddings=False)
    return _run(_of_lengths, loss, _LOG_EPSILON, logits, logit_lengths, labels, label_lengths)


@functools.cache
def _obstacle_on_default_device() -> str | None:
    client = jax.devices()[0].client
    if client.platform == "cpu":
        return None
    if "cuda" not in client.platform_version:
        return "it serves only JAX's CPU and CUDA devices"
    try:
        _binding.prepare_gpu(0)
    except _binding.Unavailable as error:
        return str(error)
    return None


def _run(compiled: Callable[..., Any], loss: Loss, log_epsilon: Any, *arguments: Any) -> jax.Array:
    arrays = map(_as_array, ("logits", "logit_paddings", "labels", "label_paddings"), arguments)
    try:
        result = compiled(loss, log_epsilon, *arrays)
        # Only the CPU's handler reports bad values, so no other device is waited for.
        if not isinstance(result, jax.core.Tracer) and _is_on_cpu(result):
            result.block_until_ready()
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not str(error).startswith("INVALID_ARGUMENT"):
            raise
        raise _InputError(str(error)) from None
    return result


def _is_on_cpu(array: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


def _as_array(name: str, value: Any) -> Any:
    if objection := _frameworks.objection_to_array(name, value):
        raise _InputError(objection)
    return value if isinstance(value, (jax.Array, np.ndarray)) else jnp.asarray(value)


@functools.partial(jax.jit, static_argnums=0)
def _of_paddings(
    loss: Loss,
    log_epsilon: Any,
    logits: jax.Array,
    logit_paddings: jax.Array,
    labels: jax.Array,
    label_paddings: jax.Array,
) -> jax.Array:
    _check_logits_and_labels(loss, logits, labels)
    _check_shape("logit_paddings", logit_paddings, logits.shape[:2])
    _check_shape("label_paddings", label_paddings, labels.shape)
    used_frames = logit_paddings == 0
    is_binary = (used_frames | (logit_paddings == 1)).all(1)
    logit_lengths = jnp.where(is_binary, used_frames.sum(1, jnp.int32), BAD_PADDING)

    counts = (label_paddings == 0).sum(1, jnp.int32)
    is_padding = jnp.arange(labels.shape[1]) >= counts[:, None]
    label_lengths = jnp.where((label_paddings == is_padding).all(1), counts, BAD_PADDING)
    return _of_batch(loss, log_epsilon, logits, labels, logit_lengths, label_lengths, used_frames)


@functools.partial(jax.jit, static_argnums=0)
def _of_lengths(
    loss: Loss,
    log_epsilon: Any,
    logits: jax.Array,
    logit_lengths: jax.Array,
    labels: jax.Array,
    label_lengths: jax.Array,
) -> jax.Array:
    def as_integers(name: str, lengths: jax.Array) -> jax.Array:
        _check_shape(name, lengths, logits.shape[:1])
        whole = lengths.astype(jnp.int32)
        return jnp.where((whole == lengths) & (whole >= 0), whole, BAD_PADDING)

    _check_logits_and_labels(loss, logits, labels)
    are_shares: Any = False
    if jnp.issubdtype(logit_lengths.dtype, jnp.floating) and logits.shape[1] > 1:
        are_shares = (logit_lengths.max(initial=0) <= 1) & (logit_lengths > 0)
    logit_lengths = jnp.where(are_shares, SHARES, as_integers("output_length", logit_lengths))
    label_lengths = as_integers("target_length", label_lengths)
    used_frames = jnp.arange(logits.shape[1]) < logit_lengths[:, None]
    return _of_batch(loss, log_epsilon, logits, labels, logit_lengths, label_lengths, used_frames)


def _of_batch(
    loss: Loss,
    log_epsilon: Any,
    logits: jax.Array,
    labels: jax.Array,
    logit_lengths: jax.Array,
    label_lengths: jax.Array,
    used_frames: jax.Array,
) -> jax.Array:
    if labels.dtype not in (jnp.int32, jnp.int64):
        given, labels = labels, labels.astype(jnp.int32)
        is_padding = jnp.arange(labels.shape[1]) >= label_lengths[:, None]
        is_whole = (is_padding | (labels.astype(given.dtype) == given)).all(1)
        label_lengths = jnp.where(is_whole, label_lengths, BAD_LABEL)

    # Under shard_map, this zero makes each array vary over every mesh axis that any of them does.
    # XLA drops the additions.
    arrays = _sharding.split_alike([logits, labels, logit_lengths, label_lengths, used_frames])
    zero = sum(jnp.zeros_like(array, jnp.int32, shape=()) for array in arrays)
    logits, *batch = (array + jnp.zeros_like(zero, array.dtype) for array in arrays)
    costs = _derivatives.costs(loss, logits, Batch(*batch))
    if log_epsilon is None:
        return costs
    return jnp.where(costs == jnp.inf, -jnp.asarray(log_epsilon, costs.dtype), costs)


def _check_logits_and_labels(loss: Loss, logits: jax.Array, labels: jax.Array) -> None:
    if logits.dtype not in (jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16):
        raise _InputTypeError(f"logits has type {logits.dtype}, but must be floating point")
    if logits.ndim != len(loss.axes):
        raise _InputError(f"logits has shape {logits.shape}, but must be ({', '.join(loss.axes)})")
    if labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise _InputError(f"labels has shape {labels.shape}, but must be ({logits.shape[0]}, L)")


def _check_shape(name: str, array: jax.Array, wanted: tuple[int, ...]) -> None:
    if array.shape != wanted:
        raise _InputError(f"{name} has shape {array.shape}, but must be {wanted}")


def _whole_numbers(name: str, values: Any) -> tuple[int, ...]:
    array = np.asarray(as_durations(values, _InputError))
    is_list = array.ndim == 1 and array.dtype.kind in "iuf"
    if not is_list or not ((np.abs(array) < 2**31) & (array == np.trunc(array))).all():
        raise _InputError(f"{name} is {values!r}, but must be a list of whole numbers in 32 bits")
    return tuple(map(int, array))
