"""The scorer for NumPy, which checks every argument. PyTorch's only converts for it."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .. import _binding
from .._numpy import arrays
from .._numpy.arrays import Array
from .._numpy.labels import Labels, refuse_masked
from . import state as states
from .state import PrefixState
from .table import Table


class CTCPrefixScorer:
    """Exact CTC scores of hypotheses that grow a label at a time, as in a beam search.

    `log_probs` is (T, N, C), or (N, T, C) with `layout="NTC"`, or (T, C) for one sample. Its rows
    are taken as normalised, and it is copied. `input_lengths` is (N,). Scores are float64 for
    float64, and otherwise float32. See Graves (2008), "Supervised Sequence Labelling with
    Recurrent Neural Networks", and Watanabe et al. (2017), "Hybrid CTC/Attention Architecture".

    Examples:
        >>> import numpy as np, alignloss
        >>> scorer = alignloss.CTCPrefixScorer(np.log([[0.5, 0.4, 0.1], [0.5, 0.2, 0.3]]))
        >>> state = scorer.start()
        >>> np.exp(scorer.score(state)).round(2).tolist()  # What the labels may begin with.
        [[0.0, 0.5, 0.25]]
        >>> state = scorer.advance(state, parents=[0, 0], labels=[1, 2])
        >>> np.exp(scorer.final(state)).round(2).tolist()  # That they are just [1], or just [2].
        [0.38, 0.23]
    """

    _threads: Callable[[], int] = staticmethod(_binding.get_num_threads)

    def __init__(
        self,
        log_probs: ArrayLike,
        input_lengths: ArrayLike | None = None,
        blank: int = 0,
        *,
        layout: str = "TNC",
    ) -> None:
        if layout not in ("TNC", "NTC"):
            raise ValueError(f"layout is {layout!r}, but must be 'TNC' or 'NTC'")
        self._layout = layout
        batch, counts = self._checked(log_probs, input_lengths, blank)
        samples, _, classes = batch.shape
        blank = operator.index(blank) % classes
        self._table = Table(samples, classes, blank, arrays.real_type(batch), self._threads)
        self._table.append(batch, counts)

    def extend(self, log_probs: ArrayLike, input_lengths: ArrayLike | None = None) -> None:
        """Takes the frames that follow each sample's last. `input_lengths` counts the new ones.

        Every state stays valid, and from now on is scored as if all frames had come at once.
        """
        table = self._table
        batch, counts = self._checked(log_probs, input_lengths, 0)
        samples, frames, classes = batch.shape
        if (samples, classes) != table.peaks.shape:
            raise ValueError(
                f"log_probs has {samples} samples and {classes} classes, but the scorer has "
                f"{len(table.lengths)} and {table.classes}"
            )
        if batch.itemsize > table.logs.itemsize:
            raise ValueError("log_probs is float64, but the scorer was made for float32")
        _binding.check_sizes((samples, table.frames + frames, classes), ())
        table.append(batch, counts)

    def start(self) -> PrefixState:
        """N hypotheses: the empty one of each sample."""
        return states.start(self._table)

    def score(self, state: PrefixState, candidates: ArrayLike | None = None) -> Array:
        """(H, K): log P(the labels begin with a hypothesis, followed by a candidate).

        `candidates` is (H, K), or (K,) for all hypotheses alike. Without it, they are all C
        classes. The blank is no label, so its score is `-inf`.
        """
        self._check_state(state)
        if candidates is not None:
            candidates = _as_indices("candidates", candidates, self._table.classes)
            if candidates.ndim == 1:
                candidates = np.tile(candidates, (len(state), 1))
            if candidates.ndim != 2 or len(candidates) != len(state):
                raise ValueError(
                    f"candidates has shape {candidates.shape}, "
                    f"but must be ({len(state)}, K) or (K,)"
                )
        return self._table.score(states.as_prefixes(state), candidates)

    def final(self, state: PrefixState) -> Array:
        """(H,): log P(the labels are exactly a hypothesis), which is minus its `ctc_loss`."""
        self._check_state(state)
        table, prefixes = self._table, states.as_prefixes(state)
        totals: Array = prefixes.forward[np.arange(len(state)), 0, table.lengths[prefixes.samples]]
        with np.errstate(over="ignore"):
            return totals.astype(table.logs.dtype)

    def advance(self, state: PrefixState, parents: ArrayLike, labels: ArrayLike) -> PrefixState:
        """New hypotheses: number i is `parents[i]` of `state`, followed by `labels[i]`.

        There may be any number of them, and `state` itself stays valid.
        """
        self._check_state(state)
        parents = _as_indices("parents", parents, len(state))
        labels = _as_indices("labels", labels, self._table.classes)
        if parents.ndim != 1 or parents.shape != labels.shape:
            raise ValueError(
                f"parents has shape {parents.shape} and labels {labels.shape}, "
                "but both must be (H,)"
            )
        if (is_blank := labels == self._table.blank).any():
            raise ValueError(
                f"labels: hypothesis {is_blank.argmax()} has the label {self._table.blank}, "
                "which is the blank"
            )
        return states.advance(state, parents, labels)

    def _checked(
        self, log_probs: ArrayLike, input_lengths: ArrayLike | None, blank: int
    ) -> tuple[Array, Array]:
        """Batch-major scores and their lengths, which have passed the checks of our losses."""
        refuse_masked("log_probs", log_probs)
        scores, layout = np.asarray(log_probs), self._layout
        if scores.ndim == 2:
            scores, layout = scores[None], "NTC"
            if input_lengths is not None and np.ndim(input_lengths) == 0:
                input_lengths = np.reshape(input_lengths, 1)
        try:
            batch = arrays.batch_major(arrays.as_scores(scores, layout), layout)
        except ValueError as error:
            raise ValueError(str(error).replace("scores has", "log_probs has")) from None
        samples, frames, _ = batch.shape
        labels = Labels(batch.shape, np.empty((samples, 0), np.int64), input_lengths, None)
        arrays.describe(_binding.CTC, batch, labels, blank).validate()
        counts = frames if labels.input_lengths is None else labels.input_lengths
        return batch, np.full(samples, counts, np.int64)

    def _check_state(self, state: object) -> None:
        if not states.belongs_to(state, self._table):
            raise ValueError("state must come from this scorer's start() or advance()")


def _as_indices(name: str, values: ArrayLike, limit: int) -> Array:
    """A copy, which no other thread can change between the check and the kernel."""
    refuse_masked(name, values)
    array = np.array(values, order="C")
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} has type {array.dtype}, but must hold whole numbers")
    is_right = (array >= 0) & (array < limit)
    if array.dtype.kind == "f":
        is_right &= array == array.round()
    if not is_right.all():
        place = np.argwhere(~is_right)[0].tolist()
        raise ValueError(
            f"{name}{place} is {array[tuple(place)]}, "
            f"but must be a whole number from 0 to {limit - 1}"
        )
    return array.astype(np.int64, copy=False)
