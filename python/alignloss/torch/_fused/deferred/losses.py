"""The rules for our losses' operators, which run a fused loss where they meet a stand-in.

Autograd saves what it would for real logits. The lattice, `saved`, is a stand-in too, whose meaning
is the fused loss. So that loss is freed, or made again by a checkpoint, just when a lattice is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ... import _ctc, _rnnt, _tdt
from ..._autograd.loss_operators import Operators
from ..._core import arguments
from ..._core.arguments import GivenLabels
from ..._core.problem import real_type
from .. import ctc
from ..inputs import Backward
from ..transducer import loss as transducer
from ..transducer.inputs import Inputs
from .meanings import Factors, Logits, are_same
from .places import Box, Place, slices
from .tensor import StandIn, are_ordinary, meaning_of, record, rule

# An option that a fused loss lacks may still have the value at which it does nothing.
_NEUTRAL = {"clamp": 0, "wildcard": None, "wildcard_log_prob": 0, "backend": "native"}


class Layer(NamedTuple):
    """The logits that a loss was given."""

    logits: Logits
    factors: Factors
    place: Place
    is_swapped: bool  # Whether the loss has the last two axes of rows the other way round.

    @staticmethod
    def of(scores: Tensor, dimensions: int) -> Layer | None:
        found = meaning_of(scores, Logits)
        if not found or not (factors := found[0].product.factors):
            return None
        logits, place = found
        if len(place.box) != dimensions or scores.dim() != dimensions:
            return None
        *first, one, other, last = range(dimensions)
        for axes in ((*first, one, other, last), (*first, other, one, last)):
            if all(place.is_axis(dim, axis) for dim, axis in enumerate(axes)):
                return Layer(logits, factors, place, is_swapped=axes[-2] == one)
        return None

    def has_logits(self, other: Logits) -> bool:
        theirs = other.product.factors
        return are_same(self.logits.bias, other.bias) and (
            other.product is self.logits.product
            or (
                theirs is not None
                and are_same(self.factors.weight, theirs.weight)
                and self.factors.hidden.matches(theirs.hidden)
            )
        )

    def in_order(self, sides: list[Any]) -> list[Any]:
        """From the order of a joiner's axes to the loss's, or back."""
        return sides[::-1] if self.is_swapped else sides

    def parameters(self) -> dict[str, Any]:
        weight, bias = self.factors.weight, self.logits.bias
        rows = slice(self.place.features.start, self.place.features.stop)
        return {
            "weight": weight[rows],
            "bias": None if bias is None else bias[rows],
            "dtype": weight.dtype,
        }

    def joiner_inputs(self, labels: tuple[Tensor, ...], options: dict[str, Any]) -> Inputs:
        hidden = self.factors.hidden
        samples, *rows = slices(self.place.box[:3], (range(0),) * 3)
        encoded, predicted = self.in_order([x[samples, y] for x, y in zip(hidden.sides, rows)])
        keys = None
        if hidden.mask:
            nodes = hidden.mask.node_keys[samples, rows[0], rows[1]]
            nodes = nodes.mT if self.is_swapped else nodes
            keys = torch.cat([hidden.mask.unit_keys, nodes.flatten()])
        assert hidden.activation
        unset: dict[str, Any] = {
            "durations": None,
            "sigma": 0.0,
            "fastemit_lambda": 0.0,
            "delay_penalty": 0.0,
        }
        return Inputs(
            encoder_out=encoded,
            predictor_out=predicted,
            targets=labels[0],
            logit_lengths=labels[1],
            target_lengths=labels[2],
            dropout_keys=keys,
            activation=hidden.activation,
            negative_slope=hidden.negative_slope,
            dropout=1 - hidden.mask.kept_share if hidden.mask else 0.0,
            **self.parameters(),
            **unset | options,
        )

    def head_inputs(self, labels: tuple[Tensor, ...], options: dict[str, Any]) -> ctc.Inputs:
        hidden = self.factors.hidden.sides[0][slices(self.place.box[:2], (range(0),) * 2)]
        return ctc.Inputs(
            hidden=hidden.transpose(0, 1) if self.is_swapped else hidden,
            targets=labels[0],
            input_lengths=labels[1],
            target_lengths=labels[2],
            early=[],
            reduction="none",
            **self.parameters(),
            **options,
        )


@dataclasses.dataclass(eq=False)
class FusedLoss:
    layer: Layer
    backward: Backward
    wanted: list[bool]  # Of the sides in the order of their axes, the weight and the bias.
    from_logits: bool


class Pass:
    """One backward pass of a fused loss, which runs when its first result is asked for."""

    def __init__(self, loss: FusedLoss, upstream: Tensor) -> None:
        self.loss, self._upstream = loss, upstream
        self._results: dict[int, Tensor] = {}

    def take(self, index: int) -> Tensor:
        """Autograd may keep or change what it gets, so a result is handed out only once."""
        index, layer = index % len(self.loss.wanted), self.loss.layer
        if index not in self._results:
            *sides, weight, bias = self.loss.backward(self._upstream)
            if len(sides) == 1 and layer.is_swapped and sides[0] is not None:
                sides = [sides[0].transpose(0, 1)]
            results = enumerate([*layer.in_order(sides), weight, bias])
            self._results = {i: x for i, x in results if x is not None}
        return self._results.pop(index)


class Term(NamedTuple):
    """A loss's gradient on its way back, which is 0 outside `support`."""

    source: Pass
    support: Box
    ahead: tuple[str, ...]  # The steps that it has yet to go back through.

    @property
    def layer(self) -> Layer:
        return self.source.loss.layer


class Gradient(NamedTuple):
    """A sum of such terms."""

    terms: tuple[Term, ...]


def alignment(
    scores: StandIn, labels: GivenLabels, options: dict[str, Any]
) -> TransducerAlignment | None:
    if not (layer := Layer.of(scores, 4)):
        return None
    with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
        inputs = layer.joiner_inputs(arguments.as_own_tensors(labels), options)
        result = transducer.alignment(inputs)
    layer.factors.hidden.call.note_fused()
    return result


def _register(
    operators: Operators,
    dimensions: int,
    fields: tuple[str, ...],
    inputs_of: Callable[..., Any],
    passes: Callable[..., tuple[Tensor, Backward]],
) -> None:
    @rule(operators.bare_forward)
    def forward(
        operation: Any, for_gradient: bool, scores: Any, *rest: Any
    ) -> tuple[Tensor, Tensor] | None:
        layer, options = Layer.of(scores, dimensions), operators.named(rest[3:])
        from_logits = options.pop("from_logits", True)
        if not layer or not are_ordinary(*rest[:3]):
            return None
        if not (from_logits or layer.logits.normalised == layer.place.features) or any(
            value != _NEUTRAL.get(name, ...)
            for name, value in options.items()
            if name not in fields
        ):
            return None
        labels, hidden = tuple(x.clone() for x in rest[:3]), layer.factors.hidden
        inputs = inputs_of(layer, labels, {x: options[x] for x in options if x in fields})
        of_layer = [layer.factors.is_weight_wanted, layer.logits.is_bias_wanted]
        wanted = [for_gradient and x for x in (*layer.in_order(list(hidden.wanted)), *of_layer)]
        losses, backward = passes(inputs, scores.expected_reduction, wanted)
        hidden.call.note_fused()
        losses = losses.to(real_type(scores))
        if not for_gradient:
            return losses, losses.new_empty(0, dtype=torch.uint8)
        return losses, record(
            lambda real: operation(True, real, *labels, *rest[3:])[1],
            [scores],
            FusedLoss(layer, backward, [*hidden.wanted, *of_layer], from_logits),
            None,
            like=scores,
            shape=(operators.saved_size(scores, *rest),),
            dtype=torch.uint8,
        )

    @rule(operators.bare_backward)
    def backward(
        operation: Any, upstream: Any, saved: Any, scores: Any, *rest: Any
    ) -> StandIn | None:
        found, loss = (
            meaning_of(scores, Logits),
            isinstance(saved, StandIn) and saved.memory.content,
        )
        if not (found and loss and isinstance(loss.meaning, FusedLoss)) or loss.is_stale:
            return None
        fused, (logits, place) = loss.meaning, found
        layer, hidden = fused.layer, fused.layer.factors.hidden
        if not (are_ordinary(upstream, *rest[:3]) and place == layer.place):
            return None
        if logits.normalised != layer.logits.normalised or not layer.has_logits(logits):
            return None
        upstream, labels = upstream.clone(), [x.clone() for x in rest[:3]]
        ahead = (
            *["log_softmax"] * (not fused.from_logits),
            "layer",
            *["dropout"] * bool(hidden.mask),
            *["activation"] * hidden.is_joiner,
        )
        return record(
            lambda *reals: operation(upstream, *reals, *labels, *rest[3:]),
            [saved, scores],
            Gradient((Term(Pass(fused, upstream), place.box, ahead),)),
            place,
            like=scores,
            shape=None if scores.stride(-1) == 1 else scores.shape,
        )


_register(_ctc.LOSS.operators, 3, ctc.Inputs._fields, Layer.head_inputs, ctc.passes)
for _loss in (_rnnt.LOSS, _tdt.LOSS):
    _register(_loss.operators, 4, Inputs._fields, Layer.joiner_inputs, transducer.passes)
