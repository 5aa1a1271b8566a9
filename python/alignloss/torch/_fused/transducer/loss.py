"""The transducer loss of a joiner whose last layer it owns, and so can run on fewer nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ...._joiner import ACTIVATIONS
from ...._numpy.options import as_durations
from ..._autograd.operators import fake_saved, first_order
from ..._autograd.reduction import reduce
from ..._core import arguments
from ..._core.arguments import Lengths
from ..._core.errors import ArgumentError
from ..._core.problem import real_type
from .. import layer
from ..inputs import Backward, declarations
from .batch import Batch
from .dropout import draw_dropout_keys, dropout_gain
from .inputs import DIFFERENTIABLE, Inputs
from .self_check import check_joiner_kernels
from .sides import check_sides
from .totals import Totals

_ACTIVATION_NAMES = tuple(ACTIVATIONS)


def linear_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    dropout: float = 0.0,
    blank: int = -1,
    reduction: str = "mean",
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """`rnnt_loss` of `linear(dropout(activation(encoder + predictor)), weight, bias)`.

    The logits are never held whole, and padding is never read.

    The targets, the lengths, the other options and the result are those of `rnnt_loss`.

    Args:
        encoder_out: (N, T, H).
        predictor_out: (N, U + 1, H).
        weight: (C, H).
        bias: (C,), or None.
        activation: "tanh", "relu", "gelu", "sigmoid", "silu" or "leaky_relu".
        negative_slope: That of "leaky_relu".
        dropout: The share of hidden units to drop. It always applies, so pass 0 to evaluate.
        durations: Makes it `tdt_loss`, with `sigma`. The last rows of `weight` score them.

    Examples:
        >>> import torch, alignloss.torch
        >>> encoded, predicted = torch.randn(1, 2, 8), torch.randn(1, 2, 8)
        >>> weight, labels = torch.zeros(2, 8), (torch.tensor([[0]]), [2], [1])
        >>> alignloss.torch.linear_rnnt_loss(encoded, predicted, weight, None, *labels)
        tensor(1.3863)
    """
    arguments.check_reduction(reduction)
    sides = {"encoder_out": encoder_out, "predictor_out": predictor_out}
    arguments.check_scores("encoder_out", encoder_out, (3,), "(N, T, H)")
    arguments.check_scores("predictor_out", predictor_out, (3,), "(N, U + 1, H)")
    check_sides(encoder_out, predictor_out)
    dtype = layer.check_layer(sides, weight, bias)
    labels = (targets, logit_lengths, target_lengths)
    shape = (*encoder_out.shape[:2], predictor_out.shape[1], weight.shape[0])
    arguments.check_labels(labels, shape, weight.is_cuda)
    durations = None if durations is None else as_durations(durations, ArgumentError)
    if activation not in _ACTIVATION_NAMES:
        raise ArgumentError(f"activation is {activation!r}, but must be one of {_ACTIVATION_NAMES}")
    if not 0 <= dropout <= 1:
        raise ArgumentError(f"dropout is {dropout}, but must be from 0 to 1")
    if durations is None and sigma != 0:
        raise ArgumentError(f"sigma is {sigma}, but belongs to TDT, and so needs durations")
    targets, frames, counts = arguments.as_own_tensors(labels)
    inputs = Inputs(
        encoder_out=encoder_out,
        predictor_out=predictor_out,
        weight=weight,
        bias=bias,
        targets=targets,
        logit_lengths=frames,
        target_lengths=counts,
        dropout_keys=draw_dropout_keys(encoder_out, predictor_out) if dropout else None,
        dtype=dtype,
        activation=activation,
        dropout=dropout,
        blank=blank,
        durations=durations,
        sigma=sigma,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        negative_slope=negative_slope,
    )
    wanted = [
        x is not None and arguments.wants_gradient(x)
        for x in (encoder_out, predictor_out, weight, bias)
    ]
    if _is_early(inputs, reduction, wanted):
        return reduce(_forward_with_gradients(*inputs, wanted)[0], reduction)
    return reduce(_forward(*inputs)[0], reduction)


def passes(inputs: Inputs, reduction: str, wanted: Sequence[bool]) -> tuple[Tensor, Backward]:
    """Each sample's loss and the backward pass, where autograd and autocast are off.

    `reduction` is only what the caller is expected to do. Any weights of the samples are right.
    """
    if not _is_early(inputs, reduction, wanted):
        losses, saved, used = _checked_batch(inputs).forward()
        return losses, lambda upstream: Batch(inputs).backward(wanted, upstream, saved, used)
    losses, totals = _checked_batch(inputs).both_passes(wanted)

    def backward(upstream: Tensor) -> Sequence[Tensor | None]:
        if (upstream != upstream[:1]).any():
            return passes(inputs, "none", wanted)[1](upstream)
        return totals.gradients(wanted, dropout_gain(inputs.dropout), upstream[:1].sum())

    return losses, backward


def alignment(inputs: Inputs) -> TransducerAlignment:
    """Likewise for the best path."""
    return _checked_batch(inputs).align()


def _is_early(inputs: Inputs, reduction: str, wanted: Sequence[bool]) -> bool:
    """Whether the forward pass makes the gradients.

    A float16 gradient would underflow without the scale that comes with the backward pass. A GPU
    multiplies again sooner than it would wait for each group of samples.
    """
    is_late = reduction == "none" or inputs.dtype == torch.float16 or inputs.weight.is_cuda
    return any(wanted) and not is_late


def _checked_batch(inputs: Inputs) -> Batch:
    if inputs.weight.is_cuda:
        check_joiner_kernels(inputs.weight.device, inputs.dtype)
    return Batch(inputs)


def _fake_forward(encoder_out: Tensor, predictor_out: Tensor, *_: Any) -> tuple[Tensor, ...]:
    samples, frames, _width = encoder_out.shape
    return (
        encoder_out.new_empty(samples, dtype=real_type(encoder_out)),
        fake_saved(encoder_out),
        encoder_out.new_empty((samples, frames, predictor_out.shape[1]), dtype=torch.bool),
    )


def _backward(
    wanted: Sequence[bool], upstream: Tensor, saved: Tensor, used: Tensor, *inputs: Any
) -> list[Tensor | None]:
    return Batch(Inputs(*inputs)).backward(wanted, upstream, saved, used)


_forward = first_order(
    "linear_rnnt_loss",
    differentiable=declarations(Inputs)[:DIFFERENTIABLE],
    others=declarations(Inputs)[DIFFERENTIABLE:],
    kept=("saved", "used"),
    forward=lambda *inputs: _checked_batch(Inputs(*inputs)).forward(),
    fake_forward=_fake_forward,
    backward=_backward,
)


def _with_early(given: Sequence[Any]) -> tuple[Inputs, list[bool]]:
    *inputs, early = given
    return Inputs(*inputs), early


def _as_outputs(losses: Tensor, totals: Totals) -> tuple[Tensor, ...]:
    return losses, *(losses.new_empty(0) if x is None else x for x in totals.tensors)


def _both_passes(*given: Any) -> tuple[Tensor, ...]:
    inputs, early = _with_early(given)
    return _as_outputs(*_checked_batch(inputs).both_passes(early))


def _fake_both_passes(*given: Any) -> tuple[Tensor, ...]:
    inputs, early = _with_early(given)
    like = inputs.encoder_out
    losses = like.new_empty(like.shape[0], dtype=real_type(like))
    return _as_outputs(losses, Totals.zeros(inputs[:DIFFERENTIABLE], early))


def _scale_gradients(
    wanted: Sequence[bool],
    upstream: Tensor,
    encoder_total: Tensor,
    predictor_total: Tensor,
    layer_total: Tensor,
    *given: Any,
) -> list[Tensor | None]:
    inputs, early = _with_early(given)
    totals = Totals([encoder_total, predictor_total, layer_total], inputs.weight.shape[1], early[2])
    if any(is_wanted and not is_early for is_wanted, is_early in zip(wanted, early)):
        totals = Batch(inputs).both_passes(wanted)[1]
    return totals.gradients(wanted, dropout_gain(inputs.dropout), upstream[:1].sum())


# Only for losses that are then summed or averaged, so that all get the same upstream gradient.
_forward_with_gradients = first_order(
    "linear_rnnt_loss_to_sum",
    differentiable=declarations(Inputs)[:DIFFERENTIABLE],
    others=(*declarations(Inputs, with_defaults=False)[DIFFERENTIABLE:], "bool[] early"),
    kept=("encoder_total", "predictor_total", "layer_total"),
    forward=_both_passes,
    fake_forward=_fake_both_passes,
    backward=_scale_gradients,
)
