"""A joiner and its loss on some samples, over just the nodes that paths use.

It multiplies a chunk of nodes at a time, and gathers a few numbers from each for the lattice. The
gradient needs the logits again, so those that were not kept are multiplied twice.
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
from .kept import KeptLogits
from .probes import Probes
from .terms import Terms

# Each round chooses nodes with so many bits of margin, and the last takes all that are left. On a
# GPU a round is a wait, so there are fewer, with wider margins.
_CPU_ROUNDS, _GPU_ROUNDS = (0, 1, 4, 8, -1), (8, 8, -1)

Labels = tuple[Tensor, Tensor, Tensor]


def new_problem(
    layer: OutputLayer, shape: Sequence[int], labels: Labels, options: dict[str, Any]
) -> Problem:
    options = dict(options)
    allows_blank_labels = options.pop("allow_blank_labels")
    logits, nodes = layer.no_rows()
    shape = (*shape, layer.classes)
    problem = Problem(_kind(options), logits, labels, shape=shape, row_nodes=nodes, **options)
    if allows_blank_labels:
        problem.admit_blank_labels(warn_of_blank_label)
    return problem


def _kind(options: dict[str, Any]) -> int:
    return RNNT if options["durations"] is None else TDT


def nodes_in(mask: Tensor) -> Tensor:
    """This waits for a GPU."""
    return mask.flatten().nonzero().flatten()


@dataclasses.dataclass
class Joiner:
    """For padded, checked labels on the layer's device. `start` comes first, and then `settle`."""

    hidden: HiddenLayer
    layer: OutputLayer
    labels: Labels
    options: dict[str, Any]
    buffer: Tensor  # For a chunk's hidden rows.
    bounds: Tensor | None = None  # On each node's arcs. Without them, every node is computed.
    is_unknown: Tensor | None = None  # The nodes that still have only those.

    def __post_init__(self) -> None:
        self._problem = new_problem(self.layer, self.hidden.shape, self.labels, self.options)
        self._rounds = _GPU_ROUNDS if self.buffer.is_cuda else _CPU_ROUNDS
        self._saved: Tensor | None = None

    def of_samples(self, samples: slice) -> Joiner:
        """It goes on from where `start` has left these samples."""
        return dataclasses.replace(
            self,
            hidden=self.hidden.of_samples(samples),
            labels=(self.labels[0][samples], self.labels[1][samples], self.labels[2][samples]),
            bounds=None if self.bounds is None else self.bounds[samples],
            is_unknown=None if self.is_unknown is None else self.is_unknown[samples],
        )

    def start(self, probes: Probes | None) -> Tensor:
        """The nodes of the first round, which nearly always are most of those that are needed."""
        t, u = (torch.arange(size, device=self.buffer.device) for size in self.hidden.shape[1:])
        frames, counts = (x[:, None, None] for x in self.labels[1:])
        is_unpadded = (t[:, None] < frames) & (u <= counts)
        if probes is None:
            return nodes_in(is_unpadded)
        self.bounds, self.is_unknown = self.hidden.bounding_arcs(probes, is_unpadded), is_unpadded
        self._saved = self._new_saved()
        return nodes_in(self._solve(self._saved.clone(), self._rounds[0])[1])

    def settle(
        self, nodes: Tensor, kept: KeptLogits | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Computes these nodes, and then any more that paths use.

        Returns the loss, what the scatter needs, and the mask of the nodes that have a gradient.
        """
        self._saved = saved = self._new_saved() if self._saved is None else self._saved
        for margin_bits in () if self.bounds is None else self._rounds[1:]:
            self._gather(saved, nodes, kept)
            solved = saved.clone()
            loss, is_chosen, is_used = self._solve(solved, margin_bits)
            if not len(nodes := nodes_in(is_chosen)):
                return loss, solved, is_used
        self._gather(saved, nodes, kept)
        solved = saved.clone()
        loss, _, is_used = self._solve(solved, 0, is_last=True)
        return loss, solved, is_used

    def align(self, nodes: Tensor) -> TransducerAlignment:
        """Bounds can only overrate a path, so a best path that meets none is the true one."""
        self.settle(nodes)
        saved, options = self._saved, self.options | {"best_path": True}
        assert saved is not None
        problem = new_problem(self.layer, self.hidden.shape, self.labels, options)
        is_visited = problem.new_loss().new_empty(self.hidden.shape)
        alignment = problem.label_spans(self.hidden.shape[2], saved.clone(), occupancy=is_visited)
        if self.is_unknown is None:
            return alignment
        # Where very many paths share the weight, the best one may run far from all of them.
        is_doubtful = (self.is_unknown & (is_visited != 0)).flatten(1).any(1)
        if not len(nodes := nodes_in(self.is_unknown & is_doubtful[:, None, None])):
            return alignment
        self._gather(saved, nodes)
        return problem.label_spans(self.hidden.shape[2], saved)

    def differentiate(
        self,
        nodes: Tensor,
        solved: Tensor,
        kept: KeptLogits,
        scale: Tensor | None,
        to_sides: Sequence[Tensor | None],
        to_layer: Terms | None,
    ) -> None:
        """Adds these nodes' part of the gradients, with each sample's `scale`."""
        places = kept.places(nodes)
        for part in (*self._chunks(0, len(places)), *self._chunks(len(places), len(nodes))):
            chunk = nodes[part]
            rows = self.hidden.rows(chunk, self.buffer)
            units = rows[:, : self.hidden.units]
            gradient = to_layer.room_for(part) if to_layer else None
            gradient = self.layer.buffer[: len(chunk)] if gradient is None else gradient
            if part.start < len(places):
                self.layer.clear_padding(gradient)
                logits, source = kept.buffer[: len(chunk)], {"score_rows": places[part]}
            else:
                logits, source = self.layer.logits(units, gradient), {}
            self._problem.with_rows(logits, chunk).compute(
                SCATTER, saved=solved, gradient=gradient, scale=scale, **source
            )
            if to_layer:
                to_layer.add(part, gradient, rows)
            if any(x is not None for x in to_sides):
                units.addmm_(gradient, self.layer.weight, beta=0)
                self.hidden.backpropagate(chunk, rows, to_sides)

    def _new_saved(self) -> Tensor:
        saved = self._problem.new_saved()
        if self.bounds is None:
            self._problem.compute(CLEAR, saved=saved)
            return saved
        labels = (torch.ones_like(self.labels[0]), *self.labels[1:])
        options = dict(self.options)
        options.update(blank=0, from_logits=False, allow_blank_labels=0)
        Problem(_kind(options), self.bounds, labels, **options).compute(GATHER, saved=saved)
        return saved

    def _gather(self, saved: Tensor, nodes: Tensor, kept: KeptLogits | None = None) -> None:
        room = kept.room_for(nodes) if kept else self.layer.buffer[:0]
        for part in (*self._chunks(0, len(room)), *self._chunks(len(room), len(nodes))):
            chunk = nodes[part]
            units = self.hidden.rows(chunk, self.buffer)[:, : self.hidden.units]
            logits = self.layer.logits(units, room[part] if part.start < len(room) else None)
            self._problem.with_rows(logits, chunk).compute(GATHER, saved=saved)

    def _solve(
        self, saved: Tensor, margin_bits: int, is_last: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the masks of the nodes to compute next and of those in use."""
        loss = self._problem.new_loss()
        occupancy = loss.new_empty(self.hidden.shape)
        self._problem.compute(LATTICE, loss=loss, saved=saved, occupancy=occupancy)
        is_unknown = self.is_unknown
        if is_unknown is None or is_last:
            is_unknown = torch.zeros_like(occupancy, dtype=torch.bool)
        size = self._size_of_gradient(loss, occupancy)
        return loss, *self.hidden.choose(occupancy, size, margin_bits, is_unknown)

    def _size_of_gradient(self, loss: Tensor, occupancy: Tensor) -> Tensor | None:
        """The loss without what options have added to it, if that is known."""
        if self.options["delay_penalty"]:
            return None
        sigma = self.options["sigma"]  # A path pays it at each node that it visits.
        return loss.sub(occupancy.sum((1, 2)), alpha=sigma) if sigma else loss

    def _chunks(self, start: int, stop: int) -> Iterator[slice]:
        """Of even sizes, as a short one would spend its time reading the weight."""
        count = -((start - stop) // max(len(self.buffer), 1))
        for i in range(count):
            yield slice(*(start + (stop - start) * j // count for j in (i, i + 1)))
