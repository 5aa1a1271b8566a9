"""Collects the gradients that groups of samples give, and chooses the form of the layer's terms."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.problem import real_type
from ..layer import OutputLayer
from . import float16
from .hidden import HiddenLayer, padded_width
from .terms import Factors, Products, Sum, Terms, term_width
from .totals import Totals


class Collector:
    """
    Args:
        room: How many numbers the terms may take.
        expected: About how many nodes will have a gradient.
        may_differ: The samples' weights are not expected to be equal.
    """

    def __init__(
        self,
        hidden: HiddenLayer,
        layer: OutputLayer,
        wanted: Sequence[bool],
        room: int,
        expected: int,
        may_differ: bool,
    ) -> None:
        self._hidden, self._layer = hidden, layer
        weight, (samples, *lengths) = layer.weight, hidden.shape
        self._sides = [
            weight.new_zeros((samples, length, padded_width(hidden.units)), dtype=real_type(weight))
            if is_wanted
            else None
            for length, is_wanted in zip(lengths, wanted)
        ]
        self._sum = Sum(layer, hidden.shape, wanted[2]) if any(wanted[2:]) else None

        height, width = len(weight), term_width(hidden.units)
        room = room if wanted[2] else 0
        self._factor_rows = room // (height + width)
        self._factors: list[Factors] = []
        self._has_factors = expected * (height + width) < min(room, 2 * samples * height * width)
        slots = min(room // (height * width), samples) if may_differ and samples > 1 else 0
        self._slots = weight.new_zeros((0 if self._has_factors else slots, height, width))
        self._apart = len(self._slots)  # So many samples have terms of their own.
        self._shrinkage = float16.shrinkage(weight.dtype, (1, *lengths))

    def sides(self, group: slice) -> list[Tensor | None]:
        return [None if x is None else x[group] for x in self._sides]

    def terms(self, group: slice, nodes: Tensor) -> Terms | None:
        """For the next group, and its nodes that have a gradient."""
        self._has_factors &= len(nodes) <= self._factor_rows
        if self._has_factors:
            self._factor_rows -= len(nodes)
            self._apart = group.stop
            samples = nodes // max(self._hidden.nodes_per_sample, 1) + group.start
            self._factors.append(Factors(self._layer, samples))
            return self._factors[-1]
        if self._sum is None or not len(slots := self._slots[group]):
            return self._sum
        return Products(slots, self._shrinkage, self._hidden.starts(nodes), self._sum)

    def totals(self, losses: Tensor, scale: Tensor | None) -> Totals:
        """`scale` is that of our own, which all gradients have had."""
        weight = self._layer.weight
        gains = (losses[: self._apart] != torch.inf).to(losses.dtype)
        if len(self._slots):
            gains /= self._shrinkage
        shared = None if self._sum is None or self._sum.is_empty else self._sum.total
        real = [losses.new_empty(0) if x is None else x for x in (*self._sides, gains, shared)]
        if scale is not None:
            real = [x.div_(scale) for x in real]
        factors = self._factors or [Factors(self._layer, weight.new_empty(0, dtype=torch.int64))]
        parts = zip(*((x.gradient, x.rows, x.samples) for x in factors))
        joined = (torch.cat(x) if len(x) > 1 else x[0] for x in parts)
        return Totals(*(x.flatten() for x in (*real, self._slots, *joined)))
