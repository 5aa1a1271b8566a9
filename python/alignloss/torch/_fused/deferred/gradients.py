"""The gradient of deferred logits, for those who ask for it or go round the tensor's overrides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd import internals
from ..._autograd.operators import only
from .record import Step


class Tie(torch.autograd.Function):
    """Makes a deferred tensor, with its place in the graph.

    An `autograd.Function` takes its inputs without asking their type, and its gradient ends here.
    """

    @staticmethod
    def forward(ctx: Any, step: Step, make: Callable[[], Tensor], *leaves: Tensor) -> Tensor:
        ctx.step = step
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if upstream is None:
            return only(ctx)
        step.family.compute("an autograd.Function")
        if internals.version_of(step.value) == step.version:
            return None, None, *_pull_back(step.value, step.leaves, upstream)
        # It was changed in place, and may have gained other leaves.
        step.value.backward(upstream, retain_graph=True, create_graph=torch.is_grad_enabled())
        return only(ctx)


class Adopt(torch.autograd.Function):
    """The real value, whose gradient goes where the deferred tensor's would."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, step: Step) -> Tensor:
        assert step.value is not None
        return step.value.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class Detour(torch.autograd.Function):
    """Passes a fused loss on. Its backward pass goes through the real logits where it must.

    That is for a second derivative, and if the logits' own gradient has been asked for since.
    """

    @staticmethod
    def forward(
        ctx: Any, step: Step, loss_of: Callable[[Tensor], Tensor], fused: Tensor, *leaves: Tensor
    ) -> Tensor:
        ctx.step, ctx.loss_of = step, loss_of
        return fused.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if not internals.keeps_graph():
            ctx.step = None  # The loss may be kept for long, and must not keep the logits.
        if step is None or not (step.family.is_gradient_wanted or torch.is_grad_enabled()):
            return only(ctx, None, None, upstream)
        step.family.note_need("a second derivative")
        with torch.enable_grad():
            loss = ctx.loss_of(step.replay({}))
        return None, None, None, *_pull_back(loss, step.leaves, upstream)


def gradients_with_detours(
    steps: Sequence[Step], outputs: Any, inputs: Sequence[Tensor], *rest: Any, **options: Any
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, where `inputs` hold the values of `steps`.

    A detour is a backward pass of its own, so hooks must collect what passes those values.
    """
    found: dict[int, list[Tensor]] = {id(step.value): [] for step in steps}
    watched = {id(x): x for x in inputs if id(x) in found}
    handles = [x.register_hook(found[key].append) for key, x in watched.items()]
    leaves = [leaf for step in steps for leaf in step.leaves]  # So that each detour is taken.
    lenient: dict[str, Any] = options | {"allow_unused": True}
    try:
        results = torch.autograd.grad(outputs, [*inputs, *leaves], *rest, **lenient)
    finally:
        for handle in handles:
            handle.remove()
    sums = {key: [x for x in parts if x is not None] for key, parts in found.items()}
    gradients = tuple(
        sum(parts[1:], parts[0]) if (parts := sums.get(id(x))) else result
        for x, result in zip(inputs, results)
    )
    if not options.get("allow_unused") and any(x is None for x in gradients):
        raise RuntimeError(
            "one of the inputs was not used in the graph, and allow_unused is not set"
        )
    return gradients


def _pull_back(value: Tensor, leaves: list[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
    keeping = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
    return torch.autograd.grad(value, leaves, upstream, allow_unused=True, **keeping)
