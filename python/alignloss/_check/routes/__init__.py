"""The ways to our losses. Each module has `routes(gpus)`, and imports its framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._numpy.arrays import Array
from ..cases import CASES, Case

# Starts to compute each sample's loss and the gradient of their sum.
Step = Callable[[], tuple[Any, Any]]

ALL_KINDS = ("ctc", "rnnt", "tdt")
# cuDNN has its own accuracy, which is that of a float32 lattice in log space.
CUDNN_TOLERANCE = 5e-3


class CannotRun(Exception):
    """This machine lacks something that the route needs."""


def _as_arrays(case: Case, loss: Any, gradient: Any) -> tuple[Array, Array]:
    return np.asarray(loss), np.asarray(gradient)


@dataclasses.dataclass(frozen=True)
class Route:
    through: str
    device: str
    kinds: tuple[str, ...]
    ours: Callable[[Case], Step]
    stock: Callable[[Case], Step] | None = None  # The framework's own CTC.
    wait: Callable[[tuple[Any, Any]], object] = id
    fetch: Callable[[Case, Any, Any], tuple[Array, Array]] = _as_arrays  # In the case's layout.
    tolerance: float = 2e-5
    cases: Sequence[Case] = CASES
