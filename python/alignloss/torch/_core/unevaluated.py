"""What a loss needs to know of logits that have not been computed. _fused/deferred has the rest."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._align import TransducerAlignment
from .arguments import GivenLabels

PlainLoss = Callable[[Tensor, GivenLabels, str, dict[str, Any]], Tensor]


class Unevaluated(Tensor):
    @abc.abstractmethod
    def fused_loss(
        self,
        kind: int,
        labels: GivenLabels,
        reduction: str,
        options: dict[str, Any],
        plain: PlainLoss,
    ) -> Tensor | None:
        """The loss, if it can be had without the logits. `plain` computes it from them."""

    @abc.abstractmethod
    def fused_alignment(
        self, labels: GivenLabels, options: dict[str, Any]
    ) -> TransducerAlignment | None:
        """A transducer's best path, if it can be had without the logits."""

    @abc.abstractmethod
    def evaluate(self, needed_by: str) -> Tensor:
        """The real tensor."""
