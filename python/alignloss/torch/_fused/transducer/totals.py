"""The sums from which a joiner's four gradients are cut. They are never in half precision."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.problem import real_type
from ..layer import add_to_layer
from .hidden import padded_width


@dataclasses.dataclass
class Totals:
    """The two padded sides', and the layer's. All but the bias's column lack dropout's gain."""

    tensors: list[Tensor | None]
    units: int
    has_weight: bool

    @classmethod
    def zeros(cls, inputs: Sequence[Any], wanted: Sequence[bool]) -> Totals:
        """For the encoder's output, the predictor's, the weight and the bias."""
        weight = inputs[2]
        totals = cls([], weight.shape[1], wanted[2])
        shapes = [(*x.shape[:2], padded_width(totals.units)) for x in inputs[:2]]
        # The bias's column follows the weight's. Tensor cores want a multiple of 8.
        shapes.append((weight.shape[0], (totals.units // 8 + 1) * 8 if wanted[2] else 1))
        for shape, is_wanted in zip(shapes, (*wanted[:2], any(wanted[2:]))):
            zeros = weight.new_zeros(shape, dtype=real_type(weight)) if is_wanted else None
            totals.tensors.append(zeros)
        return totals

    def add_to_layer(self, gradient: Tensor, rows: Tensor) -> None:
        """From some nodes' gradient of the logits, and their hidden rows."""
        total = self.tensors[2]
        if total is not None and self.has_weight:
            add_to_layer(total, None, gradient, rows[:, : total.shape[1]])
        elif total is not None:
            add_to_layer(None, total[:, 0], gradient, rows)

    def of_samples(self, samples: slice) -> Totals:
        sides = [None if x is None else x[samples] for x in self.tensors[:2]]
        return dataclasses.replace(self, tensors=[*sides, self.tensors[2]])

    def gradients(
        self, wanted: Sequence[bool], gain: float, factor: Tensor | None = None
    ) -> list[Tensor | None]:
        places: list[Any] = [*[slice(self.units)] * 3, self.units if self.has_weight else 0]
        parts = zip([*self.tensors, self.tensors[2]], places, (gain, gain, gain, 1), wanted)
        return [
            _scaled(x[..., place], number, factor) if x is not None and is_wanted else None
            for x, place, number, is_wanted in parts
        ]


def _scaled(total: Tensor, number: float, factor: Tensor | None) -> Tensor:
    """Padding, and samples with no alignment, keep their zeros even if `factor` is infinite."""
    scaled = torch.mul(total, number if factor is None else number * factor).contiguous()
    is_finite = factor is None or (factor.is_cpu and factor.isfinite())
    return scaled if is_finite else scaled.masked_fill_(total == 0, 0)
