"""The rules for a joiner's activation, an output layer, and what may lie between those and a loss.

Up to the output layer, a rule must apply whether or not the values have been computed or written.
Otherwise a checkpoint's second run could draw another dropout mask than its first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.problem import DTYPES
from .meanings import Factors, Hidden, Logits, Product
from .places import Place
from .tensor import StandIn, also_in_place, are_ordinary, aten, meaning_of, record, rule

ACTIVATIONS = {
    getattr(aten, name).default: name
    for name in ("tanh", "relu", "gelu", "sigmoid", "silu", "leaky_relu")
}
also_in_place({getattr(aten, f"{name}_").default: x for x, name in ACTIVATIONS.items()})
also_in_place({aten.add_.Tensor: aten.add.Tensor})

# A convolution's stride, padding, dilation, transposition, output padding and groups.
POINTWISE = ([1], [0], [1], False, [0], 1)


@rule(*ACTIVATIONS)
def _activation(
    operation: Any, x: StandIn, slope: float = 0.01, approximate: str = "none"
) -> StandIn | None:
    found = meaning_of(x, Hidden, even_if_stale=True)
    if not found or found[0].is_ready or approximate != "none":
        return None
    name = ACTIVATIONS[operation]
    compute = (lambda real: operation(real, slope)) if name == "leaky_relu" else operation
    meaning = found[0]._replace(activation=name, negative_slope=float(slope))
    return record(compute, [x], meaning, found[1], like=x)


def copied(
    operation: Any, x: StandIn, options: dict[str, Any], meaning: object, place: Place
) -> StandIn | None:
    """For `clone` and `_to_copy`, if the copy stays on its device and has a type of ours."""
    order = options.get("memory_format") or torch.preserve_format
    if (
        (options.get("device") or x.device) != x.device
        or (options.get("layout") or x.layout) != x.layout
        or (options.get("dtype") or x.dtype) not in DTYPES
        or options.get("pin_memory")
        or order not in (torch.preserve_format, torch.contiguous_format)
    ):
        return None
    shape = x.shape if order == torch.contiguous_format else None
    compute = functools.partial(operation, **options)
    return record(compute, [x], meaning, place, like=x, shape=shape, dtype=options.get("dtype"))


def _logits_to_put_off(x: Any) -> tuple[Logits, Place] | None:
    """Not those that have been computed, nor a few that would keep the weight's copy alive."""
    found = meaning_of(x, Logits)
    if not found or not (factors := found[0].product.factors):
        return None
    rows = [len(axis) for axis in found[1].box[:-1]]
    is_few = not x.requires_grad and math.prod(rows) <= factors.weight.shape[1] < factors.rows
    return None if is_few else found


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


@rule(aten.clone.default, aten._to_copy.default)
def _copy(operation: Any, x: StandIn, **options: Any) -> StandIn | None:
    dtype = options.get("dtype") or x.dtype
    if logits := _logits_to_put_off(x):
        return copied(operation, x, options, *logits) if holds(dtype, x.dtype) else None
    if not (found := meaning_of(x, Hidden, even_if_stale=True)):
        return None
    hidden, place = found
    if dtype != x.dtype:  # The fused layer rounds its input once, to the product's type.
        if hidden.is_cast or not hidden.is_ready:
            return None
        hidden = hidden._replace(is_cast=True)
    copy = copied(operation, x, options, hidden, place)
    if copy is not None and x.memory.content.value is not None:
        copy.values_for("")  # Otherwise a small copy would keep all of its source.
    return copy


@rule(aten.addmm.default)
def _product_with_bias(
    operation: Any, bias: Any, x: Any, weight: Any, beta: float = 1, alpha: float = 1
) -> StandIn | None:
    if (beta, alpha) != (1, 1) or not are_ordinary(weight) or weight.dim() != 2 or x.dim() != 2:
        return None
    return _layer(lambda real, w, b: operation(b, real, w.T), x, -1, weight, weight.T, bias)


@rule(aten.mm.default, aten.bmm.default)
def _product(operation: Any, x: Any, weight: Any) -> StandIn | None:
    if (matrix := shared_matrix(operation, x, weight)) is None:
        return None
    shape = weight.shape
    return _layer(lambda real, w, _: operation(real, w.T.expand(shape)), x, -1, weight, matrix.T)


def shared_matrix(operation: Any, x: Tensor, other: Tensor) -> Tensor | None:
    """A product's right operand, if it is real and one matrix serves all rows of the left."""
    if not are_ordinary(other) or not other.numel():
        return None
    if operation is aten.mm.default:
        return other if x.dim() == other.dim() == 2 else None
    is_shared = x.dim() == other.dim() == 3 and len(x) == len(other) and other.stride(0) == 0
    return other[0] if is_shared else None


@rule(aten.convolution.default)
def _convolution(operation: Any, x: Any, weight: Any, bias: Any, *geometry: Any) -> StandIn | None:
    if geometry != POINTWISE or not are_ordinary(weight) or weight.shape[2:] != (1,):
        return None
    if x.dim() != 3:
        return None

    def compute(real: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return operation(real, weight[..., None], bias, *POINTWISE)

    return _layer(compute, x, 1, weight, weight[..., 0], bias)


def _layer(
    multiply: Callable[..., Tensor],
    x: Any,
    dim: int,
    given: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> StandIn | None:
    """`weight` is the operand `given`, as (C, H). It applies to dimension `dim`."""
    if not (found := meaning_of(x, Hidden)):
        return None
    hidden, place = found
    units = hidden.sides[0].shape[-1]
    if not (
        hidden.is_ready
        and place.is_axis(dim, -1)
        and len(place.features) == units == weight.shape[1]
        and len(weight)
        and (weight.dtype, weight.device) == (x.dtype, x.device)
        and (bias is None or _is_bias(bias, x, len(weight)))
    ):
        return None
    call, shape = hidden.call, list(x.shape)
    shape[dim] = len(weight)
    own_weight, own_bias = weight.clone(), None if bias is None else bias.clone()
    product = Product(Factors(hidden, own_weight, call.may_train(given), x.numel() // units))

    def compute(real: Tensor) -> Tensor:
        product.factors = None
        return multiply(real, own_weight, own_bias)

    meaning = Logits(product, own_bias, call.may_train(bias))
    place = place.with_axis(dim, -1, range(len(weight)))
    return record(compute, [x], meaning, place, like=x, shape=shape, call=call)


def _is_bias(bias: Any, x: Tensor, classes: int) -> bool:
    form = ((classes,), x.dtype, x.device)
    return are_ordinary(bias) and (bias.shape, bias.dtype, bias.device) == form


@rule(aten.add.Tensor)
def _bias(operation: Any, x: Any, bias: Any, alpha: float = 1) -> StandIn | None:
    """`linear` adds it apart where its input is not contiguous."""
    if not (found := meaning_of(x, Logits)):
        return None
    logits, place = found
    factors = logits.product.factors
    if not factors or logits.bias is not None or logits.normalised or alpha != 1:
        return None
    classes = len(factors.weight)
    if not (place.dims and place.is_axis(-1, -1) and len(place.features) == classes):
        return None
    if x.dtype != factors.weight.dtype or not _is_bias(bias, x, classes):
        return None
    own = bias.clone()
    meaning = logits._replace(bias=own, is_bias_wanted=factors.hidden.call.may_train(bias))
    return record(lambda real: operation(real, own), [x], meaning, place, like=x)


@rule(aten._log_softmax.default)
def _log_softmax(operation: Any, x: StandIn, dim: int, widens: bool) -> StandIn | None:
    found = _logits_to_put_off(x)
    if not found or not -x.dim() <= dim < x.dim() or not found[1].is_axis(dim, -1):
        return None
    logits, place = found
    return record(
        lambda real: operation(real, dim, widens),
        [x],
        logits._replace(normalised=place.features),
        place,
        like=x,
        shape=x.shape,
        dtype=torch.float32 if widens else x.dtype,
    )


@rule(aten.cat.default)
def _join_classes(operation: Any, parts: Sequence[Any], dim: int = 0) -> StandIn | None:
    """Puts a TDT model's tokens and durations together again."""
    if len(parts) != 2 or not -parts[0].dim() <= dim < parts[0].dim():
        return None
    first, second = (_logits_to_put_off(x) for x in parts)
    # Only in one content do the rows have the same constant.
    if not (first and second and parts[0].memory is parts[1].memory):
        return None
    (logits, one), (_, other) = first, second
    if len(one.dims) != len(other.dims) or one.features.stop != other.features.start:
        return None
    classes, shape = range(one.features.start, other.features.stop), list(parts[0].shape)
    place, shape[dim] = one.with_axis(dim, -1, classes), len(classes)
    is_along_classes = one.is_axis(dim, -1) and other.is_axis(dim, -1)
    if not is_along_classes or place != other.with_axis(dim, -1, classes):
        return None
    return record(lambda *x: operation(x, dim), parts, logits, place, like=parts[0], shape=shape)


@rule(*(getattr(aten, f"new_{x}").default for x in ("empty", "empty_strided", "zeros", "ones")))
@rule(aten.new_full.default)
def _new(operation: Any, x: StandIn, *rest: Any, **options: Any) -> Any:
    return operation(torch.empty(0, dtype=x.dtype, device=x.device), *rest, **options)


@rule(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def of_same_form(operation: Any, x: StandIn, *rest: Any, **options: Any) -> Any:
    form = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return operation(form, *rest, **options | {"device": options.get("device") or x.device})
