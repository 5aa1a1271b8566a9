"""What a loss needs to know of logits that have not been computed. _fused/deferred has the rest."""

from __future__ import annotations

import abc
from typing import Any

from torch import Tensor

from ..._align import TransducerAlignment
from .arguments import GivenLabels


class Unevaluated(Tensor):
    # What its next loss will be reduced by, so that the forward pass can make the gradients.
    expected_reduction = "none"

    @abc.abstractmethod
    def fused_alignment(
        self, labels: GivenLabels, options: dict[str, Any]
    ) -> TransducerAlignment | None:
        """A transducer's best path, if it can be had without the logits."""

    @abc.abstractmethod
    def values_for(self, needed_by: str) -> Tensor:
        """The real values, only to be read, and with no gradient."""
