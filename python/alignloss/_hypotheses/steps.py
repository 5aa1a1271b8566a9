"""A step of the search as ESPnet and SpeechBrain both define it.

It differs from our own scorer's in that it gives the change in a hypothesis's score, for the whole
vocabulary; that the end token's is the finished sequence's; that log 0 is a finite number; and that
a window may confine the next label.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._numpy.arrays import Array
from .table import Prefixes, Table


class Beam(NamedTuple):
    """Hypotheses, with as many for each sample and in the samples' order."""

    forward: Array  # As in prefix.h.
    scores: Array


class Step(NamedTuple):
    """What a beam's children are made from."""

    prefixes: Prefixes
    candidates: Array | None
    scores: Array  # Of each hypothesis with each candidate.
    finals: Array  # With the end token.
    is_first: bool


class Steps:
    """The search of one batch. `padding_label` is the class that the toolkit's padding spells."""

    def __init__(
        self, logs: Tensor, lengths: Any, blank: int, eos: int, log_zero: float, padding_label: int
    ) -> None:
        samples, frames, classes = logs.shape
        self._eos, self._log_zero = range(classes)[eos], log_zero
        self.lengths = as_integers(lengths).clip(0, frames)
        real = np.float64 if logs.dtype == torch.float64 else np.float32
        self.table = Table(samples, classes, range(classes)[blank], real, torch.get_num_threads)
        rows = _as_rows(logs)
        if (self.lengths < frames).any():
            rows = rows.copy()
            for n, length in enumerate(self.lengths):
                rows[n, length:] = -np.inf
                rows[n, length:, padding_label] = 0
        self.table.append(rows, np.full(samples, frames, np.int64))

    def append(self, logs: Tensor) -> None:
        self.table.append(_as_rows(logs), np.full(len(self.lengths), logs.shape[1], np.int64))
        self.lengths = self.table.lengths

    def start(self, count: int) -> Beam:
        forward = self.table.empty_prefixes()[self._samples(count)]
        return Beam(forward, np.zeros(count, self.table.logs.dtype))

    def score(
        self, beam: Beam, last_labels: Any, candidates: Any, window: slice, is_first: bool
    ) -> tuple[Tensor, Step]:
        """`window` starts at frame 1 at the earliest. Frame 0 can hold only a first label."""
        table, forward, count = self.table, beam.forward, len(beam.scores)
        if forward.shape[2] != table.frames + 1:
            raise ValueError(
                f"the hypotheses have {forward.shape[2] - 1} frames, but the scores {table.frames}"
            )
        if is_first and window.start == 1:
            window, forward = slice(0, window.stop), forward.copy()
            forward[:, :, 0] = 0
        samples, rows = self._samples(count), np.arange(count)
        prefixes = Prefixes(forward, samples, self._tokens(last_labels, (count,)), window)
        if candidates is not None:
            candidates = self._tokens(candidates, (count, -1))
        scores = table.score(prefixes, candidates)
        np.maximum(scores, self._log_zero, out=scores)
        finals = np.maximum(forward[rows, 0, self.lengths[samples]], self._log_zero)
        finals, before = finals.astype(scores.dtype), beam.scores[:, None]
        if candidates is None:
            changes = scores - before
        else:
            changes = np.empty((count, table.classes), scores.dtype)
            changes[:] = self._log_zero - before
            changes[rows[:, None], candidates] = scores - before
        changes[:, self._eos] = finals - beam.scores
        return torch.from_numpy(changes), Step(prefixes, candidates, scores, finals, is_first)

    def select(self, step: Step, parents: Array, labels: Array, stand_in: int = 0) -> Beam:
        """For a label that was no candidate, the toolkits follow candidate number `stand_in`."""
        parents = np.arange(len(step.scores), dtype=np.int64)[parents]
        labels = self._tokens(labels, parents.shape)
        has_ended = labels == self._eos
        if step.candidates is None:
            scores = step.scores[parents, labels]
        else:
            places = (step.candidates[parents] == labels[:, None]).argmax(1)
            scores = step.scores[parents, places]
            if (is_missed := step.candidates[parents, places] != labels).any():
                scores[is_missed] = self._log_zero
                labels[is_missed] = step.candidates[parents[is_missed], stand_in]
        scores = np.where(has_ended, step.finals[parents], scores)
        forward, _ = self.table.advance(step.prefixes, parents, labels)
        if step.is_first and step.prefixes.window.start > 0:  # They set it outside the window too.
            forward[:, 0, 1] = self.table.logs[step.prefixes.samples[parents], labels, 0]
        return Beam(forward, scores)

    def parents_and_labels(self, step: Step, best: Tensor) -> tuple[Array, Array]:
        """`best` is (N, W), and counts through each sample's hypotheses and their tokens."""
        samples = len(self.lengths)
        parents, labels = np.divmod(as_integers(best).reshape(samples, -1), self.table.classes)
        parents += np.arange(samples)[:, None] * (len(step.scores) // samples)
        return parents.ravel(), labels.ravel()

    def _samples(self, count: int) -> Array:
        each, rest = divmod(count, len(self.lengths))
        if rest:
            raise ValueError(f"{len(self.lengths)} utterances cannot share {count} hypotheses")
        return np.arange(len(self.lengths), dtype=np.int64).repeat(each)

    def _tokens(self, values: Any, shape: tuple[int, ...]) -> Array:
        tokens, classes = as_integers(values).reshape(shape), self.table.classes
        if tokens.size and (highest := tokens.view(np.uint64).max()) >= classes:
            token = highest.view(np.int64)
            raise IndexError(f"the token {token} is not among CTC's {classes} classes")
        return tokens


def as_integers(values: Any) -> Array:
    host = values.numpy(force=True) if isinstance(values, Tensor) else values
    return np.array(host, np.int64, order="C")


def _as_rows(logs: Tensor) -> Array:
    logs = logs.detach().cpu()
    return logs.to(torch.promote_types(logs.dtype, torch.float32)).contiguous().numpy()
