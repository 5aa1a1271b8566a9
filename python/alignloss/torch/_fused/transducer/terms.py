"""The output layer's gradient, before the samples' weights are known.

It is a weighted sum with a term for each sample: the product of its logits' gradient and its hidden
rows. Where paths use few nodes, those two factors are small, and are kept as they are. Otherwise
each product is kept. Past a limit on their memory, and where the weights are expected to be equal,
the samples share one sum.

Of a hidden row, these take the units and the 1 that gives the bias's gradient.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..._core.problem import real_type
from ..layer import OutputLayer, add_to_layer
from . import float16


def term_width(units: int) -> int:
    return (units // 8 + 1) * 8  # Tensor cores want a multiple of 8.


class Terms(Protocol):
    """Takes a list of nodes, a part at a time and in order."""

    def room_for(self, part: slice) -> Tensor | None:
        """Where that part's gradient of the logits should be written, if it matters."""
        return None

    def add(self, part: slice, gradient: Tensor, rows: Tensor) -> None: ...


class Sum(Terms):
    """Never in half precision. Without the weight's gradient, it has only the bias's column."""

    def __init__(self, layer: OutputLayer, shape: Sequence[int], has_weight: bool) -> None:
        self._layer, self._has_weight = layer, has_weight
        self._shrinkage = float16.shrinkage(layer.weight.dtype, shape)

    @functools.cached_property
    def total(self) -> Tensor:
        weight = self._layer.weight
        width = term_width(weight.shape[1]) if self._has_weight else 1
        return weight.new_zeros((self._layer.classes, width), dtype=real_type(weight))

    @property
    def is_empty(self) -> bool:
        return "total" not in vars(self)

    def add(self, part: slice, gradient: Tensor, rows: Tensor) -> None:
        if not self._has_weight:
            return add_to_layer(None, self.total[:, 0], gradient, rows)
        with float16.wide_sums(gradient):
            columns = rows[:, : self.total.shape[1]]
            add_to_layer(self.total, None, gradient, columns, self._shrinkage)


class Factors(Terms):
    def __init__(self, layer: OutputLayer, samples: Tensor) -> None:
        """For nodes that belong to these samples."""
        weight, self.samples = layer.weight, samples
        self.gradient = weight.new_empty((len(samples), len(weight)))
        self.rows = weight.new_empty((len(samples), term_width(weight.shape[1])))

    def room_for(self, part: slice) -> Tensor:
        return self.gradient[part]

    def add(self, part: slice, gradient: Tensor, rows: Tensor) -> None:
        self.rows[part] = rows[:, : self.rows.shape[1]]


class Products(Terms):
    """Sample i has the nodes from `starts[i]` on. Those with none of the `slots` go to `rest`."""

    def __init__(self, slots: Tensor, shrinkage: float, starts: list[int], rest: Sum) -> None:
        self._slots, self._shrinkage, self._starts, self._rest = slots, shrinkage, starts, rest
        self._partial = slots.new_empty(0)

    def add(self, part: slice, gradient: Tensor, rows: Tensor) -> None:
        starts, first = self._starts, part.start
        with float16.wide_sums(gradient):
            for sample in range(bisect.bisect(starts, first) - 1, len(self._slots)):
                start, stop = max(starts[sample], first), min(starts[sample + 1], part.stop)
                if start >= part.stop:
                    break
                own = slice(start - first, stop - first)
                ends = (start == starts[sample], stop == starts[sample + 1])
                self._add_to(self._slots[sample], gradient[own], rows[own], *ends)
        if (start := max(starts[len(self._slots)] - first, 0)) < len(rows):
            self._rest.add(part, gradient[start:], rows[start:])

    def _add_to(
        self, slot: Tensor, gradient: Tensor, rows: Tensor, is_first: bool, is_last: bool
    ) -> None:
        rows = rows[:, : slot.shape[1]]
        if slot.dtype == real_type(slot) or (is_first and is_last):
            slot.addmm_(gradient.T, rows, alpha=self._shrinkage)
            return
        if is_first:  # A running sum in half precision would be rounded again and again.
            self._partial = torch.zeros_like(slot, dtype=torch.float32)
        add_to_layer(self._partial, None, gradient, rows, self._shrinkage)
        if is_last:
            slot.copy_(self._partial.mul_(self._shrinkage))
