"""The fused step as operators, which autograd, compilers and stored programs call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._autograd import internals
from ..._autograd.operators import first_order
from ..._core.problem import real_type
from ..inputs import declarations
from .batch import Batch
from .inputs import DIFFERENTIABLE, Inputs
from .self_check import checked_batch
from .totals import Totals


def _fake_losses(like: Tensor) -> Tensor:
    return like.new_empty(like.shape[0], dtype=real_type(like))


def _forward(*given: Any) -> tuple[Tensor, ...]:
    *inputs, early, are_equal = given
    losses, totals = checked_batch(Inputs(*inputs)).forward(early, may_differ=not are_equal)
    return losses, *totals


def _fake_forward(*given: Any) -> tuple[Tensor, ...]:
    inputs = Inputs(*given[:-2])
    like, types = inputs.encoder_out, Totals.types(inputs)
    return _fake_losses(like), *(
        like.new_empty(internals.unknown_size(like), dtype=x) for x in types
    )


def _backward(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> list[Tensor | None]:
    kept = len(Totals._fields)
    totals, (*inputs, early, are_equal) = Totals(*rest[:kept]), rest[kept:]
    batch = Batch(Inputs(*inputs))
    if any(is_wanted and not is_early for is_wanted, is_early in zip(wanted, early)):
        return batch.gradients(wanted, upstream)
    return batch.backward(wanted, upstream, totals, are_equal)


# After the inputs come the gradients that the forward pass is to make, and whether all samples are
# sure to get the same weight.
step = first_order(
    "linear_rnnt_step",
    differentiable=declarations(Inputs)[:DIFFERENTIABLE],
    others=(
        *declarations(Inputs, with_defaults=False)[DIFFERENTIABLE:],
        *("bool[] early", "bool are_equal"),
    ),
    kept=Totals._fields,
    forward=_forward,
    fake_forward=_fake_forward,
    backward=_backward,
)


def _define_stored(name: str, others: Sequence[str], kept: Sequence[str]) -> None:
    """One that only stored programs name. It keeps nothing, so its backward pass starts afresh."""

    def inputs_of(given: Sequence[Any]) -> Inputs:
        return Inputs(*given[: len(Inputs._fields)])

    def padded(losses: Tensor) -> tuple[Tensor, ...]:
        return losses, *(losses.new_empty(0) for _ in kept)

    def backward(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> list[Tensor | None]:
        return Batch(inputs_of(rest[len(kept) :])).gradients(wanted, upstream)

    first_order(
        name,
        differentiable=declarations(Inputs)[:DIFFERENTIABLE],
        others=others,
        kept=kept,
        forward=lambda *given: padded(checked_batch(inputs_of(given)).forward([False] * 4)[0]),
        fake_forward=lambda like, *_: padded(_fake_losses(like)),
        backward=backward,
    )


_define_stored("linear_rnnt_loss", declarations(Inputs)[DIFFERENTIABLE:], ("saved", "used"))
_define_stored(
    "linear_rnnt_loss_to_sum",
    (*declarations(Inputs, with_defaults=False)[DIFFERENTIABLE:], "bool[] early"),
    ("encoder_total", "predictor_total", "layer_total"),
)
