"""The arrays that the kernels of src/prefix/prefix.h work on. Nothing here checks an index."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import _prefix
from .._numpy.arrays import Array


class Prefixes(NamedTuple):
    """As in prefix.h. The arrays are contiguous, and the integers are int64."""

    forward: Array
    samples: Array
    last_labels: Array
    window: slice


class Table:
    """A copy of the log-probabilities, as a column over time for each sample and class."""

    def __init__(
        self, samples: int, classes: int, blank: int, dtype: type, threads: Callable[[], int]
    ) -> None:
        self.classes, self.blank, self._threads = classes, blank, threads
        self.lengths = np.zeros(samples, np.int64)
        self.frames = 0  # The longest sample's.
        self.logs: Array = np.empty((samples, classes, 0), dtype)
        self.shares = self.logs
        self.peaks = np.full((samples, classes), -np.inf)

    def append(self, logs: Array, counts: Array) -> None:
        """Sample n gains the first `counts[n]` frames of `logs`: (N, T, C), with plain rows."""
        lengths = self.lengths + counts
        frames = int(lengths.max(initial=0))
        if frames > self.logs.shape[2]:
            self._grow(max(frames, self.frames * 3 // 2))
        if logs.dtype != self.logs.dtype:
            logs = logs.astype(self.logs.dtype, order="C")
        _prefix.append(self, logs, counts, self._threads())
        self.lengths, self.frames = lengths, frames

    def _grow(self, frames: int) -> None:
        capacity = frames + -frames % _prefix.CAPACITY_STEP
        logs, shares = np.zeros((2, *self.peaks.shape, capacity), self.logs.dtype)
        held = self.logs.shape[2]
        logs[..., :held], shares[..., :held] = self.logs, self.shares
        self.logs, self.shares = logs, shares

    def empty_prefixes(self) -> Array:
        """The `forward` of each sample's."""
        forward = np.zeros((len(self.lengths), 2, self.frames + 1))
        with np.errstate(all="ignore"):
            forward[:, :, 1:] = self.blanks().cumsum(1)[:, None]
        forward[np.isnan(self.peaks[:, self.blank])] = np.nan
        return forward

    def blanks(self) -> Array:
        """(N, frames) float64, and -inf past a sample's end."""
        logs = self.logs[:, self.blank, : self.frames].astype(np.float64)
        return np.where(np.arange(self.frames) < self.lengths[:, None], logs, -np.inf)

    def score(self, prefixes: Prefixes, candidates: Array | None) -> Array:
        count, dtype = len(prefixes.samples), self.logs.dtype
        width = self.classes if candidates is None else candidates.shape[1]
        scores = np.empty((count, width), dtype)
        weights = np.empty((count, self.logs.shape[2]), dtype)
        spans = np.empty(count * _prefix.SPAN_BYTES, np.uint8)
        _prefix.score(self, prefixes, candidates, scores, weights, spans, self._threads())
        return scores

    def advance(self, prefixes: Prefixes, parents: Array, labels: Array) -> tuple[Array, Array]:
        """The children's `forward` and `in_label`."""
        forward = np.empty((len(parents), *prefixes.forward.shape[1:]))
        in_label = np.empty(len(parents))
        _prefix.advance(self, prefixes, parents, labels, forward, in_label, self._threads())
        return forward, in_label
