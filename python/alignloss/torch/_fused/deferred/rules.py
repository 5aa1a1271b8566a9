"""The operations that leave a deferred tensor deferred."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._autograd import internals
from ..._core.errors import ArgumentError
from ..layer import check_layer
from ..transducer.dropout import draw_dropout_keys, dropout_gain, dropout_mask
from .recipe import Layer, Recipe
from .tensor import RULES, Deferred, Function

_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def are_ordinary(*tensors: Any) -> bool:
    return all(
        type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in tensors
    )


def copy_of_layer(inputs: Tensor, weight: Any, bias: Any) -> Layer | None:
    """A copy, as an optimiser or FSDP may change or free the weight before it is needed."""
    if not are_ordinary(weight, *[bias] * (bias is not None)):
        return None
    try:
        dtype = check_layer({"input": inputs}, weight, bias)
    except ArgumentError:
        return None
    return Layer(weight.clone(), None if bias is None else bias.clone(), dtype, range(len(weight)))


def leaves_of(layer: Layer) -> list[Tensor]:
    return [x for x in (layer.weight, layer.bias) if x is not None]


Rule = TypeVar("Rule", bound=Function)


def _rule(*functions: Function) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _after(
    x: Deferred,
    function: Callable[[Tensor], Tensor],
    recipe: Recipe,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    leaves: Sequence[Tensor] = (),
) -> Deferred:
    shape = x.shape if shape is None else shape
    return Deferred.record(x.step.family, function, [x], leaves, recipe, shape, dtype or x.dtype)


def _activation(
    name: str, is_in_place: bool, function: Function, x: Deferred, *rest: Any, **options: Any
) -> Deferred | None:
    is_in_place = options.pop("inplace", is_in_place)
    slope = options.pop("negative_slope", rest[0] if rest else 0.01)
    is_usual = options.pop("approximate", "none") == "none" and not options
    if x.recipe.activation or len(x.recipe.sides) != 2 or not is_usual:
        return None
    if len(rest) > (name == "leaky_relu") or (is_in_place and len(x.step.family.steps) > 1):
        return None
    apply = (
        functools.partial(F.leaky_relu, negative_slope=slope)
        if name == "leaky_relu"
        else getattr(F, name)
    )
    if is_in_place and x.requires_grad != (x.requires_grad and torch.is_grad_enabled()):
        return None
    result = _after(x, apply, x.recipe._replace(activation=name, negative_slope=float(slope)))
    if not is_in_place:
        return result
    with internals.without_overrides():
        if x.grad_fn is not None:
            x.grad_fn.step = result.step  # type: ignore[attr-defined]
    x.step, x.recipe = result.step, result.recipe
    return x


for _name in ("tanh", "relu", "gelu", "sigmoid", "silu", "leaky_relu"):
    for _owner in (torch, F, Tensor):
        for _suffix in ("", "_"):
            if _function := getattr(_owner, _name + _suffix, None):
                RULES[_function] = functools.partial(_activation, _name, bool(_suffix))


@_rule(F.dropout)
def _dropout(
    _: Function, x: Deferred, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Deferred | None:
    """The mask is ours from the start, so the loss and logits that are computed later share it."""
    recipe = x.recipe
    if not 0 <= p <= 1:
        return None
    if not (training and p):
        return x
    if inplace or not recipe.activation or recipe.dropout or recipe.layer or recipe.class_axis != 3:
        return None
    # Only the shapes and the device of the two sides matter.
    like = recipe.sides[0].new_empty(())
    keys = draw_dropout_keys(like.expand(*x.shape[:2], x.shape[3]), like.expand(0, x.shape[2], 0))
    unit_keys, node_keys = keys[: x.shape[3]], keys[x.shape[3] :].view(*x.shape[:3], 1)
    return _after(
        x,
        lambda real: real * dropout_mask(node_keys, unit_keys, p).bool() * dropout_gain(p),
        recipe._replace(dropout=p, unit_keys=unit_keys, node_keys=node_keys),
    )


@_rule(F.linear)
def _linear(_: Function, x: Any, weight: Any, bias: Any = None) -> Deferred | None:
    if not isinstance(x, Deferred) or not x.recipe.activation or x.recipe.layer:
        return None
    if x.recipe.class_axis != 3 or not (layer := copy_of_layer(x, weight, bias)):
        return None
    return _after(
        x,
        lambda real: F.linear(real, layer.weight, layer.bias),
        x.recipe._replace(layer=layer),
        (*x.shape[:3], len(weight)),
        layer.dtype,
        leaves_of(layer),
    )


@_rule(F.log_softmax, torch.log_softmax, Tensor.log_softmax)
def _log_softmax(
    _: Function, x: Deferred, dim: int, dtype: Any = None, **__: Any
) -> Deferred | None:
    if not x.recipe.layer or range(x.dim())[dim] != x.recipe.class_axis or "out" in __:
        return None
    apply = functools.partial(torch.log_softmax, dim=dim, dtype=dtype)
    dtype = apply(torch.empty((0,) * x.dim(), dtype=x.dtype, device=x.device)).dtype  # Autocast's.
    if torch.promote_types(x.dtype, dtype) != dtype:
        return None
    return _after(x, apply, x.recipe._replace(is_normalised=True), dtype=dtype)


@_rule(Tensor.to, Tensor.float, Tensor.double, Tensor.contiguous, Tensor.clone, torch.clone)
def _same_values(function: Function, x: Deferred, *rest: Any, **options: Any) -> Deferred | None:
    if any(isinstance(value, Tensor) for value in (*rest, *options.values())):
        return None
    probe = function(torch.empty((0,) * x.dim(), dtype=x.dtype, device=x.device), *rest, **options)
    is_wider = (
        probe.is_floating_point() and torch.promote_types(x.dtype, probe.dtype) == probe.dtype
    )
    if probe.device != x.device or not (is_wider if x.recipe.layer else probe.dtype == x.dtype):
        return None
    return _after(x, lambda real: function(real, *rest, **options), x.recipe, dtype=probe.dtype)


@_rule(Tensor.detach, torch.detach)
def _detach(_: Function, x: Deferred) -> Deferred:
    with torch.no_grad():
        return _after(x, Tensor.detach, x.recipe)


@_rule(Tensor.squeeze, torch.squeeze)
def _squeeze(_: Function, x: Deferred, dim: int) -> Deferred | None:
    return _after(x, lambda real: real.squeeze(dim), x.recipe) if x.shape[dim] != 1 else None


@_rule(Tensor.transpose, torch.transpose)
def _transpose(function: Function, x: Deferred, dim0: int, dim1: int) -> Deferred | None:
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(function, x, order)


@_rule(Tensor.permute, torch.permute)
def _permute(_: Function, x: Deferred, *dims: Any) -> Deferred | None:
    order = [range(x.dim())[d] for d in (dims if isinstance(dims[0], int) else dims[0])]
    if sorted(order) != list(range(x.dim())):
        return None
    permute = operator.methodcaller("permute", order)
    recipe = x.recipe.with_rows(permute)._replace(class_axis=order.index(x.recipe.class_axis))
    return _after(x, permute, recipe, [x.shape[d] for d in order])


@_rule(Tensor.narrow, torch.narrow)
def _narrow(function: Function, x: Deferred, dim: int, start: Any, length: Any) -> Deferred | None:
    start, length, dim = operator.index(start), operator.index(length), range(x.dim())[dim]
    if not 0 <= start <= start + length <= x.shape[dim]:
        return None
    return _slice(function, x, (*[slice(None)] * dim, slice(start, start + length)))


@_rule(Tensor.__getitem__)
def _slice(_: Function, x: Deferred, index: Any) -> Deferred | None:
    index = index if isinstance(index, tuple) else (index,)
    gaps = [i for i, part in enumerate(index) if part is ...] or [len(index)]
    before, after = index[: gaps[0]], index[gaps[0] + 1 :]
    parts = (*before, *[slice(None)] * (x.dim() - len(before) - len(after)), *after)
    if len(parts) != x.dim() or not all(type(part) is slice for part in parts):
        return None
    ranges = [range(size)[part] for size, part in zip(x.shape, parts)]
    if not all(kept and kept.step == 1 for kept in ranges):
        return None
    parts, recipe = tuple(slice(kept.start, kept.stop) for kept in ranges), x.recipe
    axis, shape = recipe.class_axis, x.shape
    if len(ranges[axis]) != shape[axis]:
        if not recipe.layer:
            return None
        layer = recipe.layer._replace(classes=recipe.layer.classes[parts[axis]])
        recipe = recipe._replace(layer=layer, is_normalised=False)

    def cut(rows: Tensor) -> Tensor:
        is_cut = [
            d != axis and rows.shape[d] == shape[d] != len(ranges[d]) for d in range(len(shape))
        ]
        return (
            rows[tuple(p if c else slice(None) for p, c in zip(parts, is_cut))]
            if any(is_cut)
            else rows
        )

    return _after(x, lambda real: real[parts], recipe.with_rows(cut), list(map(len, ranges)))


@_rule(torch.cat)
def _join_classes(_: Function, tensors: Sequence[Any], dim: int = 0) -> Deferred | None:
    """Puts a TDT model's tokens and durations together again."""
    if len(tensors) != 2 or not all(isinstance(x, Deferred) and x.recipe.layer for x in tensors):
        return None
    first, second = tensors
    one, other = first.recipe, second.recipe
    if (
        range(first.dim())[dim] != one.class_axis
        or (one.class_axis, first.dtype) != (other.class_axis, second.dtype)
        or first.step.parents != second.step.parents  # So each row's constant is the same.
        or list(map(id, one.sides)) != list(map(id, other.sides))
        or one.layer.classes.stop != other.layer.classes.start
    ):
        return None
    layer = one.layer._replace(classes=range(one.layer.classes.start, other.layer.classes.stop))
    shape = [len(layer.classes) if d == one.class_axis else n for d, n in enumerate(first.shape)]
    return Deferred.record(
        first.step.family,
        lambda *reals: torch.cat(reals, dim),
        tensors,
        (),
        one._replace(layer=layer),
        shape,
        first.dtype,
    )


@_rule(Tensor.register_hook)
def _register_hook(_: Function, x: Deferred, hook: Function) -> Any:
    """FSDP hooks a unit's outputs only to learn that the backward pass has come."""
    if not getattr(getattr(hook, "func", hook), "__module__", "").startswith(
        "torch.distributed.fsdp"
    ):
        return None
    x.step.idle_hooks.append(hook)
    x.step.family.idle_hooks.append(hook)
    return torch.utils.hooks.RemovableHandle(collections.OrderedDict())


@_rule(F.ctc_loss)
def _ctc_loss(
    _: Function, *tensors: Any, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
) -> Tensor | None:
    """What PyTorch's function does next, which reaches us after `install`."""
    if reduction not in _REDUCTION_CODES or inspect.isbuiltin(torch.ctc_loss):
        return None
    log_probs, targets, frames, counts = tensors
    code = _REDUCTION_CODES[reduction]
    return torch.ctc_loss(log_probs, targets, frames, counts, blank, code, zero_infinity)
