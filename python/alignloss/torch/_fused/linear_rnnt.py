"""The transducer loss of a joiner whose last layer it owns, and so can run on fewer nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._joiner import ACTIVATIONS
from ..._numpy.options import as_durations
from .._autograd.operators import fake_saved, first_order
from .._autograd.reduction import reduce
from .._core import arguments
from .._core.arguments import Lengths
from .._core.errors import ArgumentError
from .._core.problem import real_type
from . import output_layer
from .dropout import draw_dropout_keys, dropout_gain
from .joiner_batch import Batch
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
    inputs = {"encoder_out": encoder_out, "predictor_out": predictor_out}
    arguments.check_scores("encoder_out", encoder_out, (3,), "(N, T, H)")
    arguments.check_scores("predictor_out", predictor_out, (3,), "(N, U + 1, H)")
    check_sides(encoder_out, predictor_out)
    dtype = output_layer.check_layer(inputs, weight, bias)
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
    return checked_joiner_loss(
        reduction,
        encoder_out,
        predictor_out,
        weight,
        bias,
        *arguments.as_own_tensors(labels),
        draw_dropout_keys(encoder_out, predictor_out) if dropout else None,
        dtype,
        activation,
        dropout,
        blank,
        durations,
        sigma,
        fastemit_lambda,
        delay_penalty,
        negative_slope,
        False,
    )


def checked_joiner_loss(reduction: str, *inputs: Any) -> Tensor:
    """Takes the arguments of a `Batch`."""
    early = [x is not None and arguments.wants_gradient(x) for x in inputs[:4]]
    # A float16 gradient would underflow without the scale that comes with the backward pass. A GPU
    # multiplies again sooner than it would wait for each group of samples.
    if reduction == "none" or not any(early) or inputs[8] == torch.float16 or inputs[0].is_cuda:
        return reduce(_forward(*inputs)[0], reduction)
    return reduce(_forward_with_gradients(*inputs, early)[0], reduction)


def checked_batch(*inputs: Any) -> Batch:
    if inputs[0].is_cuda:
        check_joiner_kernels(inputs[0].device, inputs[8])
    return Batch(*inputs)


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
    return Batch(*inputs).backward(wanted, upstream, saved, used)


_DIFFERENTIABLE = ("Tensor encoder_out", "Tensor predictor_out", "Tensor weight", "Tensor? bias")
_REQUIRED = (
    *("Tensor targets", "Tensor logit_lengths", "Tensor target_lengths"),
    *("Tensor? dropout_keys", "ScalarType dtype", "str activation", "float dropout"),
    *("int blank", "int[]? durations", "float sigma", "float fastemit_lambda"),
    "float delay_penalty",
)
_forward = first_order(
    "linear_rnnt_loss",
    differentiable=_DIFFERENTIABLE,
    others=(*_REQUIRED, "float negative_slope=0.01", "bool allow_blank_labels=False"),
    kept=("saved", "used"),
    forward=lambda *inputs: checked_batch(*inputs).forward(),
    fake_forward=_fake_forward,
    backward=_backward,
)


def _as_outputs(losses: Tensor, totals: Totals) -> tuple[Tensor, ...]:
    return losses, *(losses.new_empty(0) if x is None else x for x in totals.tensors)


def _fake_with_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    losses = inputs[0].new_empty(inputs[0].shape[0], dtype=real_type(inputs[0]))
    return _as_outputs(losses, Totals.zeros(inputs[:4], inputs[-1]))


def _scale_gradients(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> list[Tensor | None]:
    made, inputs, early = list(rest[:3]), rest[3:-1], rest[-1]
    totals = Totals(made, inputs[2].shape[1], early[2])
    if any(is_wanted and not is_early for is_wanted, is_early in zip(wanted, early)):
        totals = Batch(*inputs).both_passes(wanted)[1]
    return totals.gradients(wanted, dropout_gain(inputs[10]), upstream[:1].sum())


# Only for losses that are then summed or averaged, so that all get the same upstream gradient.
_forward_with_gradients = first_order(
    "linear_rnnt_loss_to_sum",
    differentiable=_DIFFERENTIABLE,
    others=(*_REQUIRED, "float negative_slope", "bool allow_blank_labels", "bool[] early"),
    kept=("encoder_total", "predictor_total", "layer_total"),
    forward=lambda *inputs: _as_outputs(*checked_batch(*inputs[:-1]).both_passes(inputs[-1])),
    fake_forward=_fake_with_gradients,
    backward=_scale_gradients,
)
