"""A joiner's hidden layer, `dropout(activation(encoder + predictor))`, and its kernels.

Node (n, t, u) has the number (n * T + t) * (U + 1) + u. src/joiner/joiner.h describes the arrays.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import _joiner
from ..._core import integers
from ..._core.problem import DTYPES
from .dropout import least_kept

if TYPE_CHECKING:
    from .probes import Probes


def padded_width(units: int) -> int:
    return (units // _joiner.WIDTH_STEP + 1) * _joiner.WIDTH_STEP


def padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, padded_width(rows.shape[-1]) - rows.shape[-1])).contiguous()


class HiddenLayer:
    """Its rows have the product's `dtype`, and leave out dropout's gain."""

    def __init__(
        self,
        sides: Sequence[Tensor],
        dtype: torch.dtype,
        activation: str,
        negative_slope: float,
        dropout: float,
        dropout_keys: Tensor | None,
    ) -> None:
        self.dtype, self.units = dtype, sides[0].shape[2]
        self.shape = (*sides[0].shape[:2], sides[1].shape[1])
        self.nodes_per_sample = self.shape[1] * self.shape[2]
        self._rounds_sums = torch.promote_types(sides[0].dtype, sides[1].dtype) == dtype
        self._sides = [padded(x.to(torch.promote_types(dtype, torch.float32))) for x in sides]
        self._activation, self._negative_slope, self._dropout = activation, negative_slope, dropout
        self._unit_keys = self._node_keys = None
        if dropout_keys is not None:
            self._unit_keys = padded(dropout_keys[: self.units])
            self._node_keys = dropout_keys[self.units :].contiguous().view(self.shape)

    def of_samples(self, samples: slice) -> HiddenLayer:
        part = copy.copy(self)
        part._sides = [x[samples] for x in self._sides]
        part._node_keys = None if self._node_keys is None else self._node_keys[samples]
        part.shape = (len(part._sides[0]), *self.shape[1:])
        return part

    def starts(self, nodes: Tensor) -> list[int]:
        """Where each sample starts among ascending nodes, and their end. It waits for a GPU."""
        firsts = torch.arange(self.shape[0] + 1, device=nodes.device) * self.nodes_per_sample
        return torch.searchsorted(nodes, firsts).tolist()

    def rows(self, nodes: Tensor, buffer: Tensor) -> Tensor:
        """The start of `buffer`, filled with these nodes' units, then a 1, and then zeros."""
        self._kernels().rows(nodes.data_ptr(), len(nodes), buffer.data_ptr())
        return buffer[: len(nodes)]

    def backpropagate(
        self, nodes: Tensor, gradient: Tensor, totals: Sequence[Tensor | None]
    ) -> None:
        """Adds the rows' gradient to those of the two padded sides that are given."""
        self._kernels().backward(nodes.data_ptr(), len(nodes), *_addresses(gradient, *totals))

    def bounding_arcs(self, probes: Probes, is_unpadded: Tensor) -> Tensor:
        """(N, T, U + 1, 2 + D): log-probabilities for the blank, the next label and D durations.

        They are NaN where a true logit might be NaN or +inf, which only computing it can show.
        """
        durations = len(probes.shared[0]) - 1
        arcs = self._sides[0].new_empty((*self.shape, 2 + durations))
        self._kernels().bound(
            _addresses(*probes.shared),
            _addresses(*probes.own),
            durations,
            probes.relative_error,
            *_addresses(probes.longest_hidden, is_unpadded, arcs),
        )
        return arcs

    def choose(
        self, occupancy: Tensor, loss: Tensor | None, margin_bits: int, is_unknown: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Masks of the nodes to compute next, which leave `is_unknown`, and of those in use."""
        is_chosen, is_used = torch.empty_like(is_unknown), torch.empty_like(is_unknown)
        masks = _addresses(is_unknown, is_chosen, is_used)
        self._kernels().choose(occupancy.data_ptr(), _addresses(loss)[0], margin_bits, *masks)
        return is_chosen, is_used

    def _kernels(self) -> _joiner.Kernels:
        like = self._sides[0]
        return _joiner.Kernels(
            dtype=DTYPES[self.dtype],
            sizes=(*self.shape, self.units, like.shape[2]),
            sides=_addresses(*self._sides),
            rounds_sums=self._rounds_sums,
            activation=self._activation,
            negative_slope=self._negative_slope,
            keys=_addresses(self._unit_keys, self._node_keys),
            least_kept=least_kept(self._dropout),
            threads=torch.get_num_threads(),
            stream=integers.stream(like) if like.is_cuda else None,
        )


def _addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple(0 if x is None else x.data_ptr() for x in tensors)
