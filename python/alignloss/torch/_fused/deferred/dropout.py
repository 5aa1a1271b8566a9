"""The rules for a joiner's dropout, whose mask is made from keys so that no one need store it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..transducer.dropout import draw_dropout_keys, dropout_mask
from .catching import catcher_of, may_be_replayed_without
from .forward import of_same_form
from .meanings import Hidden, Mask, Noise
from .places import Place, slices
from .status import INNER_CHECKPOINT
from .tensor import StandIn, also_in_place, aten, meaning_of, record, rule

also_in_place(
    {
        aten.bernoulli_.float: aten.bernoulli.p,
        aten.div_.Scalar: aten.div.Scalar,
        aten.div_.Tensor: aten.div.Tensor,
        aten.mul_.Tensor: aten.mul.Tensor,
    }
)


@rule(aten.empty_like.default)
def _empty_noise(operation: Any, x: StandIn, **options: Any) -> Any:
    """A CPU's dropout is this and the next three operations."""
    found = meaning_of(x, Hidden, even_if_stale=True)
    order = options.get("memory_format")
    is_usual = order in (None, torch.preserve_format, torch.contiguous_format) and not any(
        value for name, value in options.items() if name != "memory_format"
    )
    if not (found and found[0].is_joiner and is_usual):
        return of_same_form(operation, x, **options)
    compute = functools.partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
    shape = x.shape if order == torch.contiguous_format else None
    return record(compute, [], Noise(found[0]), found[1], like=x, shape=shape)


@rule(aten.bernoulli.p)
def _draw(_: Any, x: StandIn, kept_share: float = 0.5, generator: Any = None) -> StandIn | None:
    found = meaning_of(x, Noise)
    if not found or found[0].mask or generator is not None:
        return None
    return _mask(found[0].hidden, found[1], x, kept_share, x.dtype)


@rule(aten.div.Scalar, aten.div.Tensor)
def _scale(operation: Any, x: Any, divisor: Any) -> StandIn | None:
    found = meaning_of(x, Noise)
    if not found or isinstance(divisor, Tensor) or x.dtype == torch.bool:
        return None
    noise, place = found
    if not noise.mask or noise.is_scaled or divisor != noise.mask.kept_share:
        return None
    meaning = noise._replace(is_scaled=True)
    return record(lambda real: operation(real, divisor), [x], meaning, place, like=x)


@rule(aten.mul.Tensor)
def _apply(operation: Any, x: Any, factor: Any) -> StandIn | None:
    found, drawn = meaning_of(x, Hidden, even_if_stale=True), meaning_of(factor, Noise)
    if not (found and drawn and drawn[0].is_scaled and found[1] == drawn[1]):
        return None
    hidden, place = found
    is_its_own = hidden.sides is drawn[0].hidden.sides and x.dtype == factor.dtype
    if not (is_its_own and hidden.activation) or hidden.mask:
        return None
    return record(operation, [x, factor], hidden._replace(mask=drawn[0].mask), place, like=x)


@rule(aten.native_dropout.default)
def _drop(_: Any, x: StandIn, p: float, train: bool | None) -> tuple[StandIn, StandIn] | None:
    """A GPU's dropout."""
    found = meaning_of(x, Hidden, even_if_stale=True)
    if not found or train is False or not found[0].activation or found[0].mask:
        return None
    hidden, place = found
    if (is_kept := _mask(hidden, place, x, 1 - p, torch.bool)) is None:
        return None
    noise: Any = is_kept.memory.content.meaning
    meaning, gain = hidden._replace(mask=noise.mask), 1 / (1 - p)
    return record(lambda y, mask: y * mask * gain, [x, is_kept], meaning, place, like=x), is_kept


def _mask(
    hidden: Hidden, place: Place, like: Tensor, kept_share: float, dtype: torch.dtype
) -> StandIn | None:
    if not 0 < kept_share < 1:
        return None
    if may_be_replayed_without(catcher_of(hidden.call)):  # That run would draw PyTorch's mask.
        hidden.call.note_need(INNER_CHECKPOINT)
        return None
    encoded, predicted = hidden.sides
    keys, units = draw_dropout_keys(encoded, predicted), encoded.shape[2]
    mask = Mask(keys[:units], keys[units:].view(*encoded.shape[:2], -1), kept_share)
    shape, (*nodes, features) = like.shape, slices(place.box, (range(0),) * 4)

    def compute() -> Tensor:
        result = keys.new_empty(shape, dtype=dtype)
        node_keys, unit_keys = mask.node_keys[tuple(nodes)][..., None], mask.unit_keys[features]
        place.by_axis(result).copy_(dropout_mask(node_keys, unit_keys, 1 - kept_share))
        return result

    return record(compute, [], Noise(hidden, mask), place, like=like, dtype=dtype)
