"""The passes of a joiner and its loss, over just the nodes that paths use.

The forward pass multiplies a chunk of nodes at a time, and gathers a few numbers from each. The
backward pass multiplies again, unless the logits have been kept.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ...._binding import CLEAR, GATHER, LATTICE, RNNT, SCATTER, TDT
from ...._warnings import warn_of_blank_label
from ..._core.problem import Problem
from ..layer import OutputLayer
from .hidden import HiddenLayer
from .probes import Probes
from .totals import Totals

# Each round chooses nodes with so many bits of margin, and the last takes all that are left. On a
# GPU a round is a wait, so there are fewer, with wider margins.
_CPU_ROUNDS, _GPU_ROUNDS = (1, 4, 8, 8, -1), (8, 8, -1)

Labels = tuple[Tensor, Tensor, Tensor]


def new_problem(
    layer: OutputLayer, shape: Sequence[int], labels: Labels, options: dict[str, Any]
) -> Problem:
    options = dict(options)
    allows_blank_labels = options.pop("allow_blank_labels")
    logits, nodes = layer.no_rows()
    shape = (*shape, len(layer.weight))
    problem = Problem(_kind(options), logits, labels, shape=shape, row_nodes=nodes, **options)
    if allows_blank_labels:
        problem.admit_blank_labels(warn_of_blank_label)
    return problem


def _kind(options: dict[str, Any]) -> int:
    return RNNT if options["durations"] is None else TDT


class KeptLogits:
    """The forward pass's logits, for as long as they all fit."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._nodes: list[Tensor] = []
        self.rows = 0  # Counted even when they no longer fit.

    def room_for(self, chunks: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Memory for all of these nodes' logits, or else for none."""
        start, sizes = self.rows, [len(nodes) for nodes in chunks]
        self._nodes += chunks
        self.rows += sum(sizes)
        return self._buffer[start : self.rows].split(sizes) if self.is_whole else None

    @property
    def is_whole(self) -> bool:
        return self.rows <= len(self._buffer)

    def copies(self, chunks: Sequence[Tensor], out: Tensor) -> Iterator[Tensor]:
        nodes, rows = torch.cat(self._nodes).sort()
        for chunk in chunks:
            places = rows[torch.searchsorted(nodes, chunk)]
            yield torch.index_select(self._buffer, 0, places, out=out[: len(chunk)])


@dataclasses.dataclass
class Joiner:
    """For padded, checked labels on the layer's device. Without probes it computes every node."""

    hidden: HiddenLayer
    layer: OutputLayer
    labels: Labels
    options: dict[str, Any]
    buffer: Tensor  # For a chunk's hidden rows.
    probes: Probes | None = None
    kept: KeptLogits | None = None

    def __post_init__(self) -> None:
        self._problem = new_problem(self.layer, self.hidden.shape, self.labels, self.options)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, what the scatter needs, and the mask of the nodes that have a gradient."""
        saved, is_unknown = self._start()
        if solution := self._settle(saved, is_unknown):
            return solution
        loss, _, is_used = self._solve(saved, 0, is_unknown)
        return loss, saved, is_used

    def align(self) -> TransducerAlignment:
        """Bounds can only overrate a path, so a best path that meets none is the true one."""
        saved, is_unknown = self._start()
        self._settle(saved, is_unknown)
        options = self.options | {"best_path": True}
        problem = new_problem(self.layer, self.hidden.shape, self.labels, options)
        is_visited = problem.new_loss().new_empty(self.hidden.shape)
        alignment = problem.label_spans(self.hidden.shape[2], saved.clone(), occupancy=is_visited)
        # Where very many paths share the weight, the best one may run far from all of them.
        is_doubtful = (is_unknown & (is_visited != 0)).flatten(1).any(1)
        if self._gather(saved, is_unknown & is_doubtful[:, None, None]):
            return problem.label_spans(self.hidden.shape[2], saved)
        return alignment

    def backward(
        self, saved: Tensor, is_used: Tensor, scale: Tensor | None, totals: Totals
    ) -> None:
        chunks = self._chunks(is_used)
        to_sides = totals.tensors[:2]
        copies = None
        if chunks and self.kept and self.kept.is_whole:
            copies = self.kept.copies(chunks, self.layer.buffer)
        for nodes in chunks:
            rows = self.hidden.rows(nodes, self.buffer)
            units = rows[:, : self.hidden.units]
            logits = next(copies) if copies else self.layer.logits(units)
            chunk = self._problem.with_rows(logits, nodes)
            chunk.compute(SCATTER, saved=saved, gradient=logits, scale=scale)
            totals.add_to_layer(logits, rows)
            if any(x is not None for x in to_sides):
                units.addmm_(logits, self.layer.weight, beta=0)
                self.hidden.backpropagate(nodes, rows, to_sides)

    def _start(self) -> tuple[Tensor, Tensor]:
        """`saved`, and the mask of the nodes for which it holds only bounds."""
        saved = self._problem.new_saved().zero_()  # An operator's outputs repeat, gaps included.
        t, u = (torch.arange(size, device=saved.device) for size in self.hidden.shape[1:])
        is_unpadded = (t < self.labels[1][:, None])[..., None] & (
            u <= self.labels[2][:, None, None]
        )
        if self.probes is None:
            self._problem.compute(CLEAR, saved=saved)
            self._gather(saved, is_unpadded)
            return saved, is_unpadded.zero_()
        self._gather_bounds(saved, self.hidden.bounding_arcs(self.probes, is_unpadded))
        return saved, is_unpadded

    def _settle(self, saved: Tensor, is_unknown: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Computes the nodes that paths use. If its last round needed none, returns that result."""
        rounds = _GPU_ROUNDS if saved.is_cuda else _CPU_ROUNDS
        for margin_bits in rounds if self.probes else ():
            solved = saved.clone()
            loss, is_chosen, is_used = self._solve(solved, margin_bits, is_unknown)
            if not self._gather(saved, is_chosen):
                return loss, solved, is_used
        return None

    def _gather_bounds(self, saved: Tensor, arcs: Tensor) -> None:
        labels = (torch.ones_like(self.labels[0]), *self.labels[1:])
        options = dict(self.options)
        options.update(blank=0, from_logits=False, allow_blank_labels=0)
        Problem(_kind(options), arcs, labels, **options).compute(GATHER, saved=saved)

    def _gather(self, saved: Tensor, is_chosen: Tensor) -> bool:
        chunks = self._chunks(is_chosen)
        room = self.kept.room_for(chunks) if self.kept else None
        for i, nodes in enumerate(chunks):
            units = self.hidden.rows(nodes, self.buffer)[:, : self.hidden.units]
            logits = self.layer.logits(units, room[i] if room else None)
            self._problem.with_rows(logits, nodes).compute(GATHER, saved=saved)
        return bool(chunks)

    def _solve(
        self, saved: Tensor, margin_bits: int, is_unknown: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        loss = self._problem.new_loss()
        occupancy = loss.new_empty(self.hidden.shape)
        self._problem.compute(LATTICE, loss=loss, saved=saved, occupancy=occupancy)
        # These options move the loss, which then says nothing of the gradient's size.
        is_moved = self.options["sigma"] or self.options["delay_penalty"]
        masks = self.hidden.choose(occupancy, None if is_moved else loss, margin_bits, is_unknown)
        return loss, *masks

    def _chunks(self, mask: Tensor) -> Sequence[Tensor]:
        """The mask's nodes. This waits for a GPU."""
        nodes = mask.flatten().nonzero().flatten()
        return nodes.tensor_split(-(-len(nodes) // len(self.buffer))) if len(nodes) else ()
