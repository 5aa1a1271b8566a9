"""The tensor that stands for logits which have not been computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ..._autograd import internals
from ..._core.arguments import GivenLabels, as_own_tensors
from ..._core.problem import real_type
from ..._core.unevaluated import PlainLoss, Unevaluated
from .gradients import Adopt, Detour, Tie, gradients_with_detours
from .outcome import note_outcome
from .recipe import Recipe
from .record import Family, Step

Function = Callable[..., Any]

# A rule takes an operation and its arguments, and returns None if it needs the real tensor.
RULES: dict[Function, Function] = {}

_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad_fn is_cpu is_cuda is_meta is_sparse"
)
_METHODS = "size dim ndimension numel element_size get_device is_floating_point is_complex __len__"
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *internals.VIEW_QUERIES,  # FSDP asks, and it is no view.
    torch.is_floating_point,
    torch.is_complex,
}
_ASK_FOR_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}


class Deferred(Unevaluated):
    """Has the shape, type and device of the real tensor, and turns into it on any other use."""

    step: Step
    recipe: Recipe
    _real: Tensor | None = None

    @staticmethod
    def record(
        family: Family,
        function: Callable[..., Tensor],
        parents: Sequence[Deferred],
        leaves: Sequence[Tensor],
        recipe: Recipe,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Deferred:
        device = recipe.sides[0].device
        step = Step(family, function, tuple(x.step for x in parents), tuple(leaves), device.type)
        assert internals.make_wrapper
        make = functools.partial(
            internals.make_wrapper, Deferred, shape, dtype=dtype, device=device
        )
        deferred: Deferred = Tie.apply(step, make, *step.leaves)
        deferred.step = step
        deferred.recipe = recipe if torch.is_grad_enabled() else recipe.detached()
        return deferred

    def can_stay_deferred(self) -> bool:
        return not (self.step.family.is_computed or self._is_adopted())

    @internals.never_compiled
    def fused_loss(
        self,
        kind: int,
        labels: GivenLabels,
        reduction: str,
        options: dict[str, Any],
        plain: PlainLoss,
    ) -> Tensor | None:
        step = self.step
        loss = (
            self.recipe.loss(kind, labels, reduction, options) if self.can_stay_deferred() else None
        )
        if loss is None:
            return None
        step.family.status.fused += 1
        note_outcome(step.family.owner, None)
        loss = loss.to(real_type(self))
        if loss.requires_grad:
            step.family.has_fused = True
            own = as_own_tensors(labels)
            loss = Detour.apply(
                step, lambda real: plain(real, own, reduction, options), loss, *step.leaves
            )
            for hook in step.family.idle_hooks:
                loss.register_hook(hook)
        return cast(Tensor, loss)

    def fused_alignment(
        self, labels: GivenLabels, options: dict[str, Any]
    ) -> TransducerAlignment | None:
        alignment = self.recipe.alignment(labels, options) if self.can_stay_deferred() else None
        self.step.family.status.fused += alignment is not None
        return alignment

    @internals.never_compiled
    def evaluate(self, needed_by: str) -> Tensor:
        if self._real is None:
            is_adopted = self._is_adopted()
            self.step.family.compute("an autograd.Function" if is_adopted else needed_by)
            self._real = self.step.value
            if is_adopted:
                with torch.enable_grad():
                    self._real = Adopt.apply(self, self.step)
        assert self._real is not None
        return self._real

    def _is_adopted(self) -> bool:
        """Whether it is the result of an `autograd.Function`, which its gradient must pass."""
        with internals.without_overrides():
            return self.requires_grad and not self.step.wants_gradient

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found: list[Deferred] = []
        _replace((args, kwargs), found.append)
        if function in _QUERIES and not (found and found[0].step.family.is_computed):
            with internals.without_overrides():
                return function(*args, **kwargs)
        if function in RULES and all(x.can_stay_deferred() for x in found):
            try:
                if (result := RULES[function](function, *args, **kwargs)) is not None:
                    return result
            except (TypeError, IndexError):  # An unusual form, which PyTorch will take or name.
                pass
        for deferred in found if function in _ASK_FOR_GRADIENT else ():
            deferred.step.family.is_gradient_wanted = True
        name = getattr(function, "__name__", str(function))
        name = (
            getattr(function, "__self__", function).__name__
            if name in ("__get__", "__set__")
            else name
        )
        args, kwargs = _replace((args, kwargs), lambda x: x.evaluate(name))
        if function is torch.autograd.grad:
            return gradients_with_detours([x.step for x in found], *args, **kwargs)
        if not found:  # One lies in a container that we do not know.
            with internals.without_overrides():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For calls from C++. Autograd is off here, so no value is kept. `Tie` has the graph."""
        args, kwargs = _replace((args, kwargs or {}), lambda x: x.step.peek().detach())
        return function(*args, **kwargs)


def _replace(value: Any, change: Callable[[Deferred], Any]) -> Any:
    if isinstance(value, Deferred):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_replace(x, change) for x in value)
    if type(value) is dict:
        return {key: _replace(x, change) for key, x in value.items()}
    return value
