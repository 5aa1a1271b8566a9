"""The one algorithm of a training step, on a whole batch.

Bounds first tell about how many nodes each sample needs. Then a group of samples at a time, as many
as there is room for, computes those logits, solves its lattices and makes its gradients while the
logits are still at hand. The backward pass only weighs them.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import _joiner
from ...._align import TransducerAlignment
from .. import layer
from . import float16
from .collector import Collector
from .dropout import dropout_gain
from .hidden import HiddenLayer, padded_width
from .inputs import Inputs
from .joiner import Joiner, Labels, new_problem, nodes_in
from .kept import FIRST_ROUND_SHARE, KeptLogits
from .probes import Probes, make_probes
from .totals import Totals

# With fewer tokens, or fewer multiplications, bounds cost more than they save. The CPU pays for
# each sample, and a GPU for the batch's launches and waits.
_BOUNDS_FROM_TOKENS, _BOUNDS_FROM_SAMPLE_WORK, _BOUNDS_FROM_GPU_WORK = 128, 1 << 26, 1 << 36
# A chunk, the kept logits and the layer's terms may each take this fraction of the logits' size, or
# else so many bytes.
_MEMORY_SHARE = 16
_LEAST_CHUNK_BYTES, _LEAST_KEPT_BYTES, _LEAST_TERM_BYTES = 16 << 20, 32 << 20, 32 << 20
_GPU_MEMORY_SHARE = (
    64  # A GPU waits for each group, so it may also keep this fraction of its memory.
)
_LATTICE_OPTIONS = (
    *("blank", "durations", "sigma"),
    *("fastemit_lambda", "delay_penalty", "allow_blank_labels"),
)


class Batch:
    def __init__(self, inputs: Inputs, always_bounds: bool = False) -> None:
        self._inputs, self._always_bounds = inputs, always_bounds
        self._options = {name: getattr(inputs, name) for name in _LATTICE_OPTIONS}
        self._nodes = inputs.encoder_out.shape[:2].numel() * inputs.predictor_out.shape[1]

    def forward(
        self,
        wanted: Sequence[bool],
        may_differ: bool = False,
        weights: Tensor | None = None,
        first: int = 0,
    ) -> tuple[Tensor, Totals]:
        """Each sample's loss, and the gradients that are wanted.

        `may_differ` says that the samples' weights are not expected to be equal. If `weights` are
        given, they are applied at once, and all samples share the layer's sum. The samples
        before `first` are left out.
        """
        with torch.cuda.device_of(self._inputs.weight):
            whole, nodes = self._start(first)
            room = self._rows_in(_LEAST_TERM_BYTES) * len(self._layer.weight)
            room = room if weights is None else 0
            collector = Collector(self._hidden, self._layer, wanted, room, len(nodes), may_differ)
            if not any(wanted):
                losses = whole.settle(nodes)[0]
                return losses, collector.totals(losses, None)
            own_scale, scale = self._scales(whole.labels, weights)
            buffer, groups = self._layer.new_rows(self._kept_rows(len(nodes))), []
            parts = self._groups(whole, nodes, len(buffer))
            del whole  # Its lattices are of no more use, unless it is the only group.
            for group, joiner, own in parts:
                kept = KeptLogits(buffer, joiner.hidden.shape[0] * joiner.hidden.nodes_per_sample)
                loss, solved, is_used = joiner.settle(own, kept)
                used, factors = nodes_in(is_used), None if scale is None else scale[group]
                to_sides, to_layer = collector.sides(group), collector.terms(group, used)
                joiner.differentiate(used, solved, kept, factors, to_sides, to_layer)
                groups.append(loss)
            losses = torch.cat(groups)
            return losses, collector.totals(losses, own_scale)

    def backward(
        self, wanted: Sequence[bool], weights: Tensor, totals: Totals, are_equal: bool = False
    ) -> list[Tensor | None]:
        """From `forward`'s totals. Unless the weights `are_equal`, it may wait for a GPU."""
        first = len(totals.gains)
        of_shared = weights[first : first + 1].sum()
        is_in_doubt = not are_equal and len(totals.shared) and len(weights) > first + 1
        if is_in_doubt and any(wanted[2:]) and (weights[first:] != of_shared).any():
            has_weight = len(totals.shared) > len(self._inputs.weight)
            _, again = self.forward([False, False, has_weight, True], weights=weights, first=first)
            totals, of_shared = totals._replace(shared=again.shared), weights.new_ones(())
        return totals.weigh(self._inputs, wanted, weights, of_shared)

    def gradients(self, wanted: Sequence[bool], weights: Tensor) -> list[Tensor | None]:
        """For a backward pass that has no totals."""
        totals = self.forward(wanted, weights=weights)[1]
        return totals.weigh(self._inputs, wanted, torch.ones_like(weights), weights.new_ones(()))

    def align(self) -> TransducerAlignment:
        with torch.cuda.device_of(self._inputs.weight):
            whole, nodes = self._start()
            return whole.align(nodes)

    @functools.cached_property
    def _hidden(self) -> HiddenLayer:
        x = self._inputs
        sides = (x.encoder_out, x.predictor_out)
        return HiddenLayer(
            sides, x.dtype, x.activation, x.negative_slope, x.dropout, x.dropout_keys
        )

    @functools.cached_property
    def _layer(self) -> layer.OutputLayer:
        x = self._inputs
        return layer.OutputLayer(x.weight, x.bias, x.dtype, dropout_gain(x.dropout))

    def _start(self, first: int = 0) -> tuple[Joiner, Tensor]:
        """The samples before `first` are given no frames."""
        targets, frames, counts = self._checked_labels()
        labels = (targets, F.pad(frames[first:], (first, 0)) if first else frames, counts)
        weight, allowed = self._layer.weight, self._rows_in(_LEAST_CHUNK_BYTES)
        rows = layer.rows_per_chunk(weight.device, allowed, weight.shape, weight.itemsize)
        # Both buffers are made once, as many of slightly different sizes would fragment the heap.
        self._layer.reserve(rows := min(rows, self._nodes))
        buffer = weight.new_empty((rows, padded_width(self._hidden.units)))
        whole = Joiner(self._hidden, self._layer, labels, self._options, buffer)
        return whole, whole.start(self._probes(labels))

    def _groups(
        self, whole: Joiner, nodes: Tensor, rows: int
    ) -> Iterator[tuple[slice, Joiner, Tensor]]:
        """Runs of samples whose first nodes fit in so many rows, or else single samples."""
        samples, rows = self._hidden.shape[0], int(rows * FIRST_ROUND_SHARE)
        if len(nodes) <= rows or samples == 1:
            yield slice(0, samples), whole, nodes
            return
        whole = whole.of_samples(slice(None))  # This lets its lattices go.
        starts, start = self._hidden.starts(nodes), 0
        while start < samples:
            stop = max(bisect.bisect(starts, starts[start] + rows) - 1, start + 1)
            own = nodes[starts[start] : starts[stop]] - start * self._hidden.nodes_per_sample
            yield slice(start, stop), whole.of_samples(slice(start, stop)), own
            start = stop

    def _scales(
        self, labels: Labels, weights: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Our own scale, if the type needs one, and the whole of each sample's."""
        if self._inputs.dtype != torch.float16:
            return None, weights
        scale = float16.own_scale(self._inputs, *labels[1:])
        if weights is None:
            return scale, scale.expand(len(labels[1])).contiguous()
        scale = scale / float16.largest(weights).clamp(min=1e-30)
        return scale, scale * weights

    def _kept_rows(self, first_round: int) -> int:
        device, least_bytes = self._inputs.weight.device, _LEAST_KEPT_BYTES
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            least_bytes = max(least_bytes, memory // _GPU_MEMORY_SHARE)
        return min(self._rows_in(least_bytes), 2 * first_round + len(self._layer.buffer))

    def _rows_in(self, least_bytes: int) -> int:
        row_bytes = len(self._layer.weight) * self._layer.weight.itemsize
        return max(self._nodes // _MEMORY_SHARE, least_bytes // max(row_bytes, 1), 1)

    def _checked_labels(self) -> Labels:
        """On the layer's device, with padded targets. Those on the host go there once."""
        given = (self._inputs.targets, self._inputs.logit_lengths, self._inputs.target_lengths)
        problem = new_problem(self._layer, self._hidden.shape, given, self._options)
        problem.validate()
        targets, frames, counts = problem.labels_on_device(given)
        frames, counts = frames.reshape(-1).long(), counts.reshape(-1).long()
        if targets.dim() == 1:
            # On a GPU no check has been made, and -1 gives a NaN loss.
            frames = frames.where((counts.sum() == len(targets)) & (counts >= 0).all(), -1)
            positions = torch.arange(self._hidden.shape[2] - 1, device=targets.device)
            places = (counts.cumsum(0) - counts)[:, None] + positions
            targets = F.pad(targets, (0, 1))[places.clamp(0, len(targets))]
        return targets, frames, counts

    def _probes(self, labels: Labels) -> Probes | None:
        """None where bounds cannot pay."""
        weight, (samples, _, positions) = self._layer.weight, self._hidden.shape
        least_work = _BOUNDS_FROM_GPU_WORK if weight.is_cuda else _BOUNDS_FROM_SAMPLE_WORK * samples
        durations = len(self._inputs.durations or ())
        tokens = self._layer.classes - durations
        if not self._always_bounds and (
            tokens < _BOUNDS_FROM_TOKENS
            or durations > _joiner.MOST_BOUNDED_DURATIONS
            or self._nodes * weight.numel() <= least_work
        ):
            return None
        targets, _, counts = labels
        blank = self._inputs.blank % tokens
        following = F.pad(targets, (0, positions))[:, :positions].long().clamp(0, tokens - 1)
        # The last position has no label, and any token but the blank can stand in.
        has_label = torch.arange(positions, device=targets.device) < counts[:, None]
        following = following.where(has_label, (blank + 1) % tokens)
        return make_probes(self._layer, following, blank, tokens)
