"""The transducer loss of a joiner whose last layer it owns, and so can run on fewer nodes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ...._joiner import ACTIVATIONS
from ...._numpy.options import as_durations
from ..._autograd import internals
from ..._autograd.reduction import reduce
from ..._core import arguments
from ..._core.arguments import Lengths
from ..._core.errors import ArgumentError
from .. import layer
from ..inputs import Backward
from . import operators
from .batch import Batch
from .dropout import draw_dropout_keys
from .inputs import Inputs
from .self_check import checked_batch
from .sides import check_sides

_ACTIVATION_NAMES = tuple(ACTIVATIONS)
_is_transformed, *_ = internals.OBSERVERS  # By `torch.func`.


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
    # `vmap` could not stack the totals, whose sizes depend on the values.
    is_early = torch.compiler.is_compiling() or not any(
        is_active() for is_active in internals.OBSERVERS[:1]
    )
    early = [
        is_early and x is not None and arguments.wants_gradient(x)
        for x in (encoder_out, predictor_out, weight, bias)
    ]
    return reduce(operators.step(*inputs, early, reduction != "none")[0], reduction)


def passes(inputs: Inputs, reduction: str, wanted: Sequence[bool]) -> tuple[Tensor, Backward]:
    """Each sample's loss and the backward pass, where autograd and autocast are off.

    `reduction` is only what the caller is expected to do. Any weights of the samples are right.
    """
    losses, totals = checked_batch(inputs).forward(wanted, may_differ=reduction == "none")
    return losses, lambda upstream: Batch(inputs).backward(wanted, upstream, totals)


def alignment(inputs: Inputs) -> TransducerAlignment:
    """Likewise for the best path."""
    return checked_batch(inputs).align()
