"""What the forward pass leaves of a joiner's four gradients, for the backward pass to weigh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.problem import real_type
from ..layer import transposed_product
from . import float16
from .dropout import dropout_gain
from .hidden import padded_width
from .inputs import Inputs
from .terms import term_width


class Totals(NamedTuple):
    """All are flat, and empty if not needed. terms.py explains the layer's.

    All but the bias's gradient lack dropout's gain.
    """

    encoder: Tensor  # Padded, as is the next.
    predictor: Tensor
    gains: Tensor  # What each of the first samples' terms lacks, apart from its weight.
    shared: Tensor  # The sum of the other samples' terms.
    products: Tensor
    gradient: Tensor  # The two factors, and the sample of each of their rows.
    rows: Tensor
    samples: Tensor

    @staticmethod
    def types(inputs: Inputs) -> list[torch.dtype]:
        return [*[real_type(inputs.weight)] * 4, *[inputs.dtype] * 3, torch.int64]

    def weigh(
        self, inputs: Inputs, wanted: Sequence[bool], weights: Tensor, of_shared: Tensor
    ) -> list[Tensor | None]:
        """The gradients, for these weights of the samples and of their shared sum."""
        gain, (classes, units) = dropout_gain(inputs.dropout), inputs.weight.shape
        results: list[Tensor | None] = [None] * len(wanted)
        for i, side in enumerate((inputs.encoder_out, inputs.predictor_out)):
            if wanted[i]:
                total = self[i].view(*side.shape[:2], padded_width(units))[..., :units]
                results[i] = _scaled(total, gain * weights[:, None, None])
        if not any(wanted[2:]):
            return results

        own = (weights[: len(self.gains)] * self.gains).where(self.gains != 0, 0)
        summed = self._summed(classes, units, own, of_shared)
        # The bias's column follows the weight's, if there are any.
        of_bias = units if summed is None or summed.shape[1] > 1 else 0
        for i, columns, factor in ((2, slice(units), gain), (3, slice(of_bias, of_bias + 1), 1)):
            if not wanted[i]:
                continue
            result = self._multiplied(inputs, columns, factor * own) if len(self.samples) else None
            if summed is not None:
                part = summed[:, columns] * factor
                result = part.contiguous() if result is None else result.add_(part)
            shape = (classes, units)[: 4 - i]
            results[i] = own.new_zeros(shape) if result is None else result.view(shape)
        return results

    def _summed(self, classes: int, units: int, own: Tensor, of_shared: Tensor) -> Tensor | None:
        total = _scaled(self.shared.view(classes, -1), of_shared) if len(self.shared) else None
        if len(self.products):
            slots = self.products.view(len(own), -1, term_width(units))[:, :classes]
            total = own.new_zeros(slots.shape[1:]) if total is None else total
            for slot, weight in zip(slots, own[:, None]):
                total.addcmul_(slot, weight)
        return total

    def _multiplied(self, inputs: Inputs, columns: slice, own: Tensor) -> Tensor:
        gradient, rows = (x.view(len(self.samples), -1) for x in (self.gradient, self.rows))
        rows, weights, classes = rows[:, columns], own[self.samples, None], len(inputs.weight)
        if rows.dtype == own.dtype:
            return gradient[:, :classes].T @ (rows * weights)
        # As shares of the largest, equal weights add no rounding, and small ones do not underflow.
        peak = float16.largest(own).clamp(min=1e-30)
        shape = (*inputs.encoder_out.shape[:2], inputs.predictor_out.shape[1])
        shrinkage = float16.shrinkage(rows.dtype, shape)
        with float16.wide_sums(rows):
            rows = (rows * (weights / peak)).to(rows.dtype)
            product = transposed_product(gradient, rows, shrinkage)
        return product[:classes].float().mul_(peak / shrinkage)


def _scaled(total: Tensor, factor: Tensor) -> Tensor:
    """Padding, and samples with no alignment, keep their zeros even if `factor` is infinite."""
    scaled = torch.mul(total, factor).contiguous()
    is_finite = factor.is_cpu and factor.isfinite().all()
    return scaled if is_finite else scaled.masked_fill_(total == 0, 0)
