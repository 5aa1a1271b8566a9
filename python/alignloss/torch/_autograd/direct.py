"""Both passes of a loss on plain tensors of any device and form, with no operator between."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._binding import GATHER, LATTICE, SCATTER
from .._core import arguments, integers
from .._core.problem import new_gradient
from .loss_operators import Operators


class DirectCall:
    """The problem is described once, for both passes. It gives each sample's loss."""

    __slots__ = ("_labels", "_problem", "score_shape", "score_type")

    def __init__(
        self,
        operators: Operators,
        scores: Tensor,
        labels: arguments.GivenLabels,
        options: dict[str, Any],
    ) -> None:
        if scores.is_cuda:  # Now, while a tensor of lengths can be told from a list.
            integers.refuse_capture_of(labels)
        frames, counts = map(arguments.as_plain_lengths, labels[1:])
        self._labels = (arguments.own(labels[0]), frames, counts)
        self.score_type, self.score_shape = scores.dtype, scores.shape
        self._problem = operators.problem(scores, self._labels, options)

    def forward(self, scores: Tensor, for_gradient: bool) -> tuple[Tensor, tuple[Any, ...]]:
        """The losses, and for autograd to keep, the scores, `saved` and the labels on a GPU."""
        losses = self._problem.new_loss()
        saved = self._problem.new_saved() if for_gradient else None
        self._problem.compute(GATHER | LATTICE, loss=losses, saved=saved)
        self._problem.forget_scores()
        guarded = [x for x in self._labels if not isinstance(x, list) and x.is_cuda]
        return losses, (scores, saved, *guarded)

    def backward(self, upstream: Tensor, saved: Tensor, scores: Tensor) -> Tensor:
        gradient = new_gradient(scores)
        problem = self._problem.with_rows(scores)
        problem.compute(SCATTER, saved=saved, gradient=gradient, scale=upstream)
        return gradient

    def labels(self) -> arguments.GivenLabels:
        return self._labels

    def label_counts(self) -> Tensor:
        return self._problem.target_lengths_on_device(self._labels[2])
