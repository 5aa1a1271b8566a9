"""What deferred logits stand for, in the terms of the losses that own their output layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ...._binding import CTC
from ..._autograd.reduction import reduce
from ..._core import arguments
from ..._core.arguments import GivenLabels
from .. import ctc
from ..transducer import loss as transducer
from ..transducer.inputs import Inputs


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # Of the product.
    classes: range  # The rows that are still in the logits.

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        if len(self.classes) == len(self.weight):
            return self.weight, self.bias
        rows = slice(self.classes.start, self.classes.stop)
        return self.weight[rows], None if self.bias is None else self.bias[rows]


class Recipe(NamedTuple):
    """`layer(dropout(activation(sum of sides)))`, up to a constant in each row of logits.

    The sides and `node_keys` have the axes of the logits, with hidden units in place of classes.
    """

    sides: tuple[Tensor, ...]  # A joiner's two, or a CTC head's one input.
    class_axis: int
    activation: str | None = None
    negative_slope: float = 0.01
    dropout: float = 0.0
    unit_keys: Tensor | None = None
    node_keys: Tensor | None = None
    layer: Layer | None = None
    is_normalised: bool = False

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> Recipe:
        node_keys = None if self.node_keys is None else change(self.node_keys)
        return self._replace(sides=tuple(map(change, self.sides)), node_keys=node_keys)

    def detached(self) -> Recipe:
        layer = self.layer
        if layer:
            bias = None if layer.bias is None else layer.bias.detach()
            layer = layer._replace(weight=layer.weight.detach(), bias=bias)
        return self.with_rows(lambda x: x.detach() if x.requires_grad else x)._replace(layer=layer)

    def loss(
        self, kind: int, labels: GivenLabels, reduction: str, options: dict[str, Any]
    ) -> Tensor | None:
        """None if no fused loss computes this."""
        is_ctc = kind == CTC
        if (
            self.layer is None
            or (len(self.sides), self.class_axis) != ((1, 2) if is_ctc else (2, 3))
            or not (self.is_normalised or options.get("from_logits", True))
            or options.get("clamp")
            or options.get("wildcard")
            or options.get("backend", "native") != "native"
        ):
            return None
        if is_ctc:
            return self._ctc(self.layer, labels, reduction, options)
        inputs = self._joiner_inputs(self.layer, labels, options)
        if not inputs:
            return None
        wanted = [x is not None and arguments.wants_gradient(x) for x in inputs[:4]]
        if transducer._is_early(Inputs(*inputs), reduction, wanted):
            return reduce(transducer._forward_with_gradients(*inputs, wanted)[0], reduction)
        return reduce(transducer._forward(*inputs)[0], reduction)

    @torch.no_grad()
    def alignment(self, labels: GivenLabels, options: dict[str, Any]) -> TransducerAlignment | None:
        """None if this is no joiner."""
        if self.layer is None or (len(self.sides), self.class_axis) != (2, 3):
            return None
        inputs = self._joiner_inputs(self.layer, labels, options)
        with torch.autocast(self.layer.weight.device.type, enabled=False):
            return transducer.alignment(Inputs(*inputs)) if inputs else None

    def _ctc(
        self, layer: Layer, labels: GivenLabels, reduction: str, options: dict[str, Any]
    ) -> Tensor:
        hidden, (weight, bias) = self.sides[0], layer.parameters()
        arguments.check_labels(labels, (hidden.shape[1], len(hidden), len(weight)), hidden.is_cuda)
        wanted = [x is not None and arguments.wants_gradient(x) for x in (hidden, weight, bias)]
        loss: Tensor = ctc._forward(
            hidden,
            weight,
            bias,
            *arguments.as_own_tensors(labels),
            ctc._early(layer.dtype, reduction, wanted),
            layer.dtype,
            reduction,
            options["blank"],
            options["zero_infinity"],
            options.get("allow_blank_labels", False),
        )[0]
        return loss

    def _joiner_inputs(
        self, layer: Layer, labels: GivenLabels, options: dict[str, Any]
    ) -> tuple[Any, ...] | None:
        """The arguments of a `Batch`."""
        encoded, predicted = sorted(self.sides, key=lambda x: (x.shape[2] != 1, x.shape[1] == 1))
        if encoded.shape[2] != 1 or predicted.shape[1] != 1 or len(encoded) != len(predicted):
            return None
        shape = (*encoded.shape[:2], predicted.shape[2], len(layer.classes))
        arguments.check_labels(labels, shape, encoded.is_cuda)
        keys = None
        if self.unit_keys is not None and self.node_keys is not None:
            keys = torch.cat([self.unit_keys, self.node_keys.flatten()])
        return (
            encoded[:, :, 0],
            predicted[:, 0],
            *layer.parameters(),
            *arguments.as_own_tensors(labels),
            keys,
            layer.dtype,
            self.activation,
            self.dropout,
            options["blank"],
            options.get("durations"),
            options.get("sigma", 0.0),
            options.get("fastemit_lambda", 0.0),
            options.get("delay_penalty", 0.0),
            self.negative_slope,
            options.get("allow_blank_labels", False),
        )
