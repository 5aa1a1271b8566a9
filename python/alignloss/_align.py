"""The results of forced alignment. Stored pickles name this module."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """A label on frames `start` to `end - 1`. `confidence` is its mean probability there."""

    label: int
    start: int
    end: int
    confidence: float


@dataclasses.dataclass(frozen=True, eq=False)
class Alignment:
    """The best path of each sample.

    Attributes:
        path: (N, T) each frame's class. -1 in padded frames, and throughout if there is no path.
        log_prob: (N,) the path's log-probability, or `-inf` if there is none.
        frame_log_probs: (N, T) the terms of that sum. 0 in padded frames.
        blank: The blank's class.
    """

    path: NDArray[np.int64]
    log_prob: NDArray[Any]
    frame_log_probs: NDArray[Any]
    blank: int

    def spans(self, n: int) -> list[Span]:
        """One span for each label of sample `n`, in order. Empty if it has no path."""
        path = self.path[n]
        probabilities = np.exp(self.frame_log_probs[n].astype(np.float64))
        edges = np.flatnonzero(np.diff(path, prepend=-1, append=-1)).tolist()
        return [
            Span(int(path[start]), start, end, float(probabilities[start:end].mean()))
            for start, end in itertools.pairwise(edges)
            if path[start] != self.blank
        ]


class TransducerAlignment(NamedTuple):
    """Where each label lies on a transducer's best path, as arrays or as tensors.

    Attributes:
        start: (N, U) the frame in which each label is emitted. -1 in padding, and with no path.
        end: (N, U) one past its last frame. A TDT label lasts for its duration, and at least for
            one frame. An RNN-T label lasts for one.
        label_log_probs: (N, U) the log-probability of its token in that frame. 0 in padding.
        log_prob: (N,) the path's log-probability, or `-inf` if there is none.
    """

    start: Any
    end: Any
    label_log_probs: Any
    log_prob: Any
