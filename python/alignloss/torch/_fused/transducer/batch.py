"""From the inputs of `linear_rnnt_loss`'s operators to the passes of a `Joiner`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import _joiner
from ...._align import TransducerAlignment
from .. import layer
from .dropout import dropout_gain
from .hidden import HiddenLayer, padded_width
from .inputs import DIFFERENTIABLE, Inputs
from .joiner import Joiner, KeptLogits, Labels, new_problem
from .probes import Probes, make_probes
from .totals import Totals

# With fewer tokens, or fewer multiplications, bounds cost more than they save. The CPU pays for
# each sample, and a GPU for the batch's launches and waits.
_BOUNDS_FROM_TOKENS, _BOUNDS_FROM_SAMPLE_WORK, _BOUNDS_FROM_GPU_WORK = 128, 1 << 26, 1 << 36
_BOUNDS_UP_TO_SHARE = 0.95  # Of the nodes that are computed in spite of them.
_MEMORY_SHARE = 20  # A chunk takes this fraction of the logits' size, and so do kept logits.
_LEAST_KEPT_BYTES, _LEAST_CHUNK_BYTES = 32 << 20, 16 << 20
_LATTICE_OPTIONS = (
    *("blank", "durations", "sigma"),
    *("fastemit_lambda", "delay_penalty", "allow_blank_labels"),
)


class Batch:
    def __init__(self, inputs: Inputs) -> None:
        sides, weight = (inputs.encoder_out, inputs.predictor_out), inputs.weight
        self._inputs = inputs[:DIFFERENTIABLE]
        self._labels = (inputs.targets, inputs.logit_lengths, inputs.target_lengths)
        self._blank, self._tokens = inputs.blank, len(weight) - len(inputs.durations or ())
        self._options = {name: getattr(inputs, name) for name in _LATTICE_OPTIONS}
        self._hidden = HiddenLayer(
            sides,
            inputs.dtype,
            inputs.activation,
            inputs.negative_slope,
            inputs.dropout,
            inputs.dropout_keys,
        )
        gain = dropout_gain(inputs.dropout)
        self._layer = layer.OutputLayer(weight, inputs.bias, inputs.dtype, gain)
        self._nodes = sides[0].shape[:2].numel() * sides[1].shape[1]

    def forward(self, always_bounds: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        with torch.cuda.device_of(self._layer.weight):
            labels = self._checked_labels()
            return self._joiner(labels, self._probes(labels, always_bounds)).forward()

    def align(self) -> TransducerAlignment:
        with torch.cuda.device_of(self._layer.weight):
            labels = self._checked_labels()
            return self._joiner(labels, self._probes(labels)).align()

    def backward(
        self, wanted: Sequence[bool], upstream: Tensor, saved: Tensor, is_used: Tensor
    ) -> list[Tensor | None]:
        totals = Totals.zeros(self._inputs, wanted)
        with torch.cuda.device_of(saved):
            labels = self._shapes_of_labels() if saved.is_cuda else self._checked_labels()
            self._joiner(labels).backward(saved, is_used, upstream, totals)
        return totals.gradients(wanted, self._layer.gain)

    def both_passes(self, wanted: Sequence[bool]) -> tuple[Tensor, Totals]:
        """The losses, and the gradients of their sum. No product runs twice where logits fit.

        A few samples at a time go through both passes. The share of nodes that one group has
        computed tells how many samples the next can take, and whether bounds pay.
        """
        labels = self._checked_labels()
        whole = self._joiner(labels, self._probes(labels))
        weight, totals = self._layer.weight, Totals.zeros(self._inputs, wanted)
        room = self._rows_in_memory(_LEAST_KEPT_BYTES)
        buffer = weight.new_empty((min(room, self._nodes), len(weight)))
        ends = (labels[1] * (labels[2] + 1)).cumsum(0)
        losses, start, done, share = [weight.new_empty(0, dtype=torch.float32)], 0, 0, 1.0
        probes = whole.probes
        while start < len(ends):
            fitting = int((ends <= done + room / min(1.25 * share, 1)).sum())
            group = slice(start, max(fitting, start + 1))
            joiner = dataclasses.replace(
                whole,
                hidden=self._hidden.of_samples(group),
                labels=(labels[0][group], labels[1][group], labels[2][group]),
                probes=probes and probes.of_samples(group),
                kept=(kept := KeptLogits(buffer)),
            )
            with torch.cuda.device_of(weight):
                loss, saved, is_used = joiner.forward()
                joiner.backward(saved, is_used, None, totals.of_samples(group))
            losses.append(loss)
            nodes = int(ends[group.stop - 1]) - done
            start, done, share = group.stop, done + nodes, (kept.rows + 1) / (nodes + 1)
            if nodes >= room / 2 and share > _BOUNDS_UP_TO_SHARE:
                probes = None
        return torch.cat(losses).to(torch.promote_types(weight.dtype, torch.float32)), totals

    def _joiner(self, labels: Labels, probes: Probes | None = None) -> Joiner:
        weight = self._layer.weight
        allowed = self._rows_in_memory(_LEAST_CHUNK_BYTES)
        rows = layer.rows_per_chunk(weight.device, allowed, weight.shape, weight.itemsize)
        # Both buffers are made once, as many of slightly different sizes would fragment the heap.
        self._layer.reserve(rows := min(rows, self._nodes))
        buffer = weight.new_empty((rows, padded_width(self._hidden.units)))
        return Joiner(self._hidden, self._layer, labels, self._options, buffer, probes)

    def _rows_in_memory(self, least_bytes: int) -> int:
        row_bytes = len(self._layer.weight) * self._layer.weight.itemsize
        return max(self._nodes // _MEMORY_SHARE, least_bytes // row_bytes, 1)

    def _checked_labels(self) -> Labels:
        """On the layer's device, with padded targets. Those on the host go there once."""
        problem = new_problem(self._layer, self._hidden.shape, self._labels, self._options)
        problem.validate()
        targets, frames, counts = problem.labels_on_device(self._labels)
        frames, counts = frames.reshape(-1).long(), counts.reshape(-1).long()
        if targets.dim() == 1:
            # On a GPU no check has been made, and -1 gives a NaN loss.
            frames = frames.where((counts.sum() == len(targets)) & (counts >= 0).all(), -1)
            positions = torch.arange(self._hidden.shape[2] - 1, device=targets.device)
            places = (counts.cumsum(0) - counts)[:, None] + positions
            targets = F.pad(targets, (0, 1))[places.clamp(0, len(targets))]
        return targets, frames, counts

    def _shapes_of_labels(self) -> Labels:
        """A GPU's scatter has the labels in `saved`, so they need not be uploaded again."""
        targets, (samples, _, positions) = self._labels[0], self._hidden.shape
        shape = targets.shape if targets.dim() == 2 else (samples, positions - 1)
        unread = [self._layer.weight.new_empty(x, dtype=torch.int32) for x in (shape, samples)]
        return unread[0], unread[1], unread[1]

    def _probes(self, labels: Labels, always: bool = False) -> Probes | None:
        """None where bounds cannot pay."""
        weight, (samples, _, positions) = self._layer.weight, self._hidden.shape
        least_work = _BOUNDS_FROM_GPU_WORK if weight.is_cuda else _BOUNDS_FROM_SAMPLE_WORK * samples
        if not always and (
            self._tokens < _BOUNDS_FROM_TOKENS
            or len(weight) - self._tokens > _joiner.MOST_BOUNDED_DURATIONS
            or self._nodes * weight.numel() <= least_work
        ):
            return None
        targets, _, counts = labels
        blank = self._blank % self._tokens
        following = F.pad(targets, (0, positions))[:, :positions].long().clamp(0, self._tokens - 1)
        # The last position has no label, and any token but the blank can stand in.
        has_label = torch.arange(positions, device=targets.device) < counts[:, None]
        following = following.where(has_label, (blank + 1) % self._tokens)
        return make_probes(self._layer, following, blank, self._tokens)
