"""A set of hypotheses, and how it grows: by a label, or by the frames that came since."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._numpy.arrays import Array
from .table import Prefixes, Table


class Progress(NamedTuple):
    """What is known of H prefixes after the first `lengths[n]` frames of each sample."""

    lengths: Array
    forward: Array  # As in prefix.h.
    # (H, 1 + L, 2). For each prefix of a prefix, the paths that end at the last frame in its last
    # label, and those that end in a blank. From these, the lattice can go on.
    edges: Array


class PrefixState:
    """Some hypotheses of one `CTCPrefixScorer`, all with as many labels. `len` counts them.

    Attributes:
        samples: (H,) The sample that each belongs to, as a read-only NumPy array.
        labels: (H, L) Its labels, likewise.
    """

    def __init__(self, table: Table, samples: Array, labels: Array, progress: Progress) -> None:
        self._table, self._samples, self._labels = table, samples, labels
        self._progress = progress

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def samples(self) -> Array:
        return _read_only(self._samples)

    @property
    def labels(self) -> Array:
        return _read_only(self._labels)


def belongs_to(state: object, table: Table) -> bool:
    return isinstance(state, PrefixState) and state._table is table


def start(table: Table) -> PrefixState:
    samples, forward = np.arange(len(table.lengths), dtype=np.int64), table.empty_prefixes()
    edges = np.full((len(samples), 1, 2), -np.inf)
    edges[:, 0, 1] = forward[samples, 1, table.lengths]
    labels = np.empty((len(samples), 0), np.int64)
    return PrefixState(table, samples, labels, Progress(table.lengths, forward, edges))


def as_prefixes(state: PrefixState) -> Prefixes:
    """Over every frame that the table now has."""
    table, labels = state._table, state._labels
    if state._progress.lengths is not table.lengths:
        state._progress = _caught_up(state)
    last = labels[:, -1].copy() if labels.size else np.full(len(state), table.blank, np.int64)
    return Prefixes(state._progress.forward, state._samples, last, slice(None))


def advance(state: PrefixState, parents: Array, labels: Array) -> PrefixState:
    table, samples = state._table, state._samples[parents]
    forward, in_label = table.advance(as_prefixes(state), parents, labels)
    in_blank = forward[np.arange(len(samples)), 1, table.lengths[samples]]
    edge = np.stack([in_label, in_blank], 1)[:, None]
    edges = np.concatenate([state._progress.edges[parents], edge], 1)
    spelt = np.concatenate([state._labels[parents], labels[:, None]], 1)
    return PrefixState(table, samples, spelt, Progress(table.lengths, forward, edges))


def _caught_up(state: PrefixState) -> Progress:
    """Paths that were still at an earlier label count too, so the whole lattice goes on."""
    table, samples, labels, old = state._table, state._samples, state._labels, state._progress
    forward = np.full((len(samples), 2, table.frames + 1), -np.inf)
    forward[:, :, : old.forward.shape[2]] = old.forward
    edges = old.edges.copy()
    begins, ends = old.lengths[samples], table.lengths[samples]
    is_new_label = np.diff(labels, prepend=-1) != 0
    with np.errstate(all="ignore"):
        for step in range((ends - begins).max(initial=0)):
            rows = np.flatnonzero(begins + step < ends)
            n, t = samples[rows], begins[rows] + step
            in_label, in_blank = edges[rows, :, 0], edges[rows, :, 1]
            total = np.logaddexp(in_label, in_blank)
            entering = np.where(is_new_label[rows], total[:, :-1], in_blank[:, :-1])
            emitted = table.logs[n[:, None], labels[rows], t[:, None]]
            edges[rows, 1:, 0] = np.logaddexp(in_label[:, 1:], entering) + emitted
            edges[rows, :, 1] = total + table.logs[n, table.blank, t][:, None]
            forward[rows, 0, t + 1] = np.logaddexp(edges[rows, -1, 0], edges[rows, -1, 1])
            forward[rows, 1, t + 1] = edges[rows, -1, 1]
    is_nan = np.isnan(table.peaks[samples[:, None], labels]).any(1)
    forward[is_nan | np.isnan(table.peaks[samples, table.blank])] = np.nan
    return Progress(table.lengths, forward, edges)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
