"""Starts deferred logits, from the calls that a fused module makes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._autograd import internals
from ..._core.devices import is_served
from ..._core.problem import DTYPES
from .outcome import NOTHING_CAUGHT, note_outcome
from .recipe import Layer, Recipe
from .record import Family, FuseStatus
from .rules import are_ordinary, copy_of_layer, leaves_of
from .tensor import Deferred, Function

STATUSES: weakref.WeakKeyDictionary[torch.nn.Module, FuseStatus] = weakref.WeakKeyDictionary()

_SUMS = (Tensor.add, Tensor.__add__, torch.add)


def catching(
    module: torch.nn.Module, head: torch.nn.Module | None = None
) -> contextlib.AbstractContextManager[Any]:
    """Around a call of `module`. It catches the product of a CTC `head`, or else a joiner's sum."""
    if torch.compiler.is_compiling():
        _say_that_the_compiler_traces(type(module).__name__, module.training)
        return contextlib.nullcontext()
    is_observed = internals.is_jit_tracing() or any(test() for test in internals.OBSERVERS)
    if is_observed or None in (internals.make_wrapper, internals.without_overrides):
        return contextlib.nullcontext()
    note_outcome(type(module).__name__, NOTHING_CAUGHT)
    return _Catcher(module, head)


def is_worth_fusing(head: torch.nn.Module | None) -> bool:
    """With fewer classes than inputs, a CTC head's logits are smaller than what stands for them."""
    classes, units = getattr(head, "out_features", 0), getattr(head, "in_features", 0)
    if isinstance(head, torch.nn.Conv1d):
        classes, units = head.out_channels, head.in_channels
    return classes > units


def last_layer(module: torch.nn.Module) -> torch.nn.Module | None:
    layers = [x for x in module.modules() if isinstance(x, (torch.nn.Linear, torch.nn.Conv1d))]
    return layers[-1] if layers else None


@internals.constant_while_compiling
def _say_that_the_compiler_traces(owner: str, is_training: bool) -> bool:
    FuseStatus().note_need(owner, "a compiled or exported graph", is_training)
    return True


class _Catcher(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module, head: torch.nn.Module | None) -> None:
        super().__init__()
        self._module, self._head = module, head
        self._families: list[Family] = []

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for family in self._families:
            family.is_in_module = False

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        deferred = None
        if not kwargs and not torch.compiler.is_compiling():
            if self._head is None:
                deferred = self._sum(*args) if function in _SUMS and len(args) == 2 else None
            elif function is F.linear or function is F.conv1d:
                deferred = self._product(function, *args)
        return function(*args, **kwargs or {}) if deferred is None else deferred

    def _sum(self, first: Any, second: Any) -> Deferred | None:
        if not (_can_start(first, 4) and _can_start(second, 4) and first.device == second.device):
            return None
        encoded, predicted = (first, second) if first.shape[2] == 1 else (second, first)
        (samples, frames, _, width), positions = encoded.shape, predicted.shape[2]
        # A decoder's step has one frame or one position, and its logits are always read.
        if (
            encoded.shape[2] != 1
            or min(frames, positions) == 1
            or predicted.shape != (samples, 1, positions, width)
        ):
            return None
        # Copies, as the caller may change its own in place before the logits are needed.
        sides = (encoded.clone(), predicted.clone())
        shape, dtype = (samples, frames, positions, width), torch.result_type(first, second)
        recipe = Recipe(sides, class_axis=3)
        return Deferred.record(
            self._family(), lambda: sides[0] + sides[1], (), sides, recipe, shape, dtype
        )

    def _product(
        self, function: Function, hidden: Any, weight: Any, bias: Any = None, *geometry: Any
    ) -> Deferred | None:
        assert self._head is not None
        if not (_can_start(hidden, 3) and self._is_of_head(weight)):
            return None
        axis = 2 if function is F.linear else 1
        if axis == 1 and (weight.shape[2:], *geometry) != ((1,), (1,), (0,), (1,), 1):
            return None
        layer = copy_of_layer(hidden.movedim(axis, 2), weight.flatten(1), bias)
        if layer is None:
            return None
        hidden, shape = hidden.clone(), list(hidden.shape)
        shape[axis] = len(weight)
        return Deferred.record(
            self._family(),
            functools.partial(_multiply, function, hidden, layer, weight.shape),
            (),
            [hidden, *leaves_of(layer)],
            Recipe((hidden,), axis, layer=layer),
            shape,
            layer.dtype,
        )

    def _is_of_head(self, weight: Tensor) -> bool:
        head: Any = self._head
        own = dict(head.named_parameters(recurse=False)).get("weight")
        # Reading a parametrised weight again would compute it again, so its size must tell.
        classes = getattr(head, "out_features", None) or head.out_channels
        return weight is own if own is not None else weight.dim() > 1 and len(weight) == classes

    def _family(self) -> Family:
        status = STATUSES.setdefault(self._module, FuseStatus())
        self._families.append(Family(type(self._module).__name__, status))
        return self._families[-1]


def _multiply(function: Function, hidden: Tensor, layer: Layer, weight_shape: torch.Size) -> Tensor:
    logits: Tensor = function(hidden, layer.weight.view(weight_shape), layer.bias)
    return logits


def _can_start(tensor: Any, dimensions: int) -> bool:
    return (
        are_ordinary(tensor)
        and tensor.dim() == dimensions
        and tensor.dtype in DTYPES
        and tensor.numel() > 0
        and is_served(tensor)
    )
