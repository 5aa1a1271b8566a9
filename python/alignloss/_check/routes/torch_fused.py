"""The losses that own their output layer, on layers that give a case's own logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import alignloss.torch

from ..._numpy.arrays import Array
from ..cases import CASES, TIMED, Case
from . import Step

_UNITS = 192


@dataclasses.dataclass(frozen=True, eq=False)
class LayerCase(Case):
    """Its logits are those of `inputs`, and its answer's gradient is that of the weight."""

    inputs: tuple[Array, ...] = ()
    hidden: Any = None

    @functools.cached_property
    def answer(self) -> Any:
        loss, gradient = super().answer
        return loss, gradient.reshape(-1, gradient.shape[-1]).T @ self.hidden.reshape(-1, _UNITS)


def _with_layer(case: Case, classes: int) -> LayerCase:
    rng, rows = np.random.default_rng(0), case.logits.shape[:-1]
    shapes = [rows] if case.kind == "ctc" else [rows[:2], rows[::2]]
    # In whole sixteenths, the logits are exact in float32.
    *sides, weight, bias = (
        (rng.integers(-4, 5, shape) / 16).astype(np.float32)
        for shape in [*((*x, _UNITS) for x in shapes), (classes, _UNITS), (classes,)]
    )
    hidden = sides[0]
    if case.kind != "ctc":
        hidden = np.maximum(sides[0][:, :, None] + sides[1][:, None], 0)
    fields = {field.name: getattr(case, field.name) for field in dataclasses.fields(case)}
    fields["logits"] = hidden @ weight.T + bias
    return LayerCase(**fields, inputs=(*sides, weight, bias), hidden=hidden)


# The transducers are large enough for their forward pass to try bounds.
LAYER_CASES = [_with_layer(case, 1031) for case in (CASES[1], CASES[2], CASES[4])]


def prepare(device: str, case: Case) -> Step:
    case = _with_layer(case, case.logits.shape[-1]) if case is TIMED else case
    assert isinstance(case, LayerCase)
    # NVIDIA's images switch TF32 on, whose rounding would pass for a fault of ours.
    torch.set_float32_matmul_precision("highest")
    inputs = [torch.tensor(x, device=device, requires_grad=True) for x in case.inputs]
    arguments = (*inputs, *map(torch.tensor, case.labels))
    loss_of: Callable[..., torch.Tensor] = alignloss.torch.linear_ctc_loss
    if case.kind != "ctc":
        loss_of = functools.partial(alignloss.torch.linear_rnnt_loss, activation="relu")

    def step() -> tuple[Any, Any]:
        loss = loss_of(*arguments, blank=0, reduction="none", **case.options)
        return loss.detach(), torch.autograd.grad(loss.sum(), inputs)[-2]

    return step
