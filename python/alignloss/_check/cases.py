"""Seeded, ragged batches. Their answers come from `reference`, which shares no code with us."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from .. import reference
from .._numpy.arrays import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Logits are (T, N, C) for CTC, and (N, T, U + 1, C) for a transducer. The blank is 0."""

    kind: str
    logits: Array
    targets: Array  # Padded with 0. This and the lengths are int32.
    input_lengths: Array
    target_lengths: Array
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def labels(self) -> tuple[Array, Array, Array]:
        return self.targets, self.input_lengths, self.target_lengths

    @functools.cached_property
    def answer(self) -> Any:
        function = getattr(reference, f"{self.kind}_loss_and_grad")
        return function(self.logits, *self.labels, **self.options)

    def __str__(self) -> str:
        samples, labels = self.targets.shape
        return f"T={self.input_lengths.max()}, N={samples}, C={self.logits.shape[-1]}, L={labels}"


def _draw(kind: str, frames: int, samples: int, classes: int, labels: int, **options: Any) -> Case:
    rng = np.random.default_rng(0)
    kept = np.linspace(1, 0.6, samples)
    input_lengths, target_lengths = np.ceil(kept * [[frames], [labels]]).astype(np.int32)
    targets = rng.integers(1, classes, (samples, labels), np.int32)
    targets[np.arange(labels) >= target_lengths[:, None]] = 0
    rows = (frames, samples) if kind == "ctc" else (samples, frames, labels + 1)
    logits = rng.standard_normal((*rows, classes + len(options.get("durations", ()))), np.float32)
    return Case(kind, logits, targets, input_lengths, target_lengths, options)


TIMED = _draw("ctc", 150, 16, 28, 40)
# Short and long rows take different kernels, as do lattices narrower and wider than a warp.
CASES = (
    TIMED,
    _draw("ctc", 30, 3, 1031, 5),
    _draw("rnnt", 20, 3, 28, 35),
    _draw("rnnt", 9, 2, 1031, 3),
    _draw("tdt", 20, 3, 28, 35, durations=(0, 1, 2, 4), sigma=0.05),
    _draw("tdt", 9, 2, 1031, 3, durations=(0, 1, 3)),
)
