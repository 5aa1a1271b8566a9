"""The inputs that the benchmark times, and the form in which a framework enters it."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Shape:
    kind: str
    frames: int
    samples: int
    classes: int
    labels: int


LARGE_SHAPES = {
    "asr-chars": Shape("ctc", 375, 16, 36, 200),
    "warp-chars": Shape("ctc", 150, 64, 28, 40),
    "warp-5k": Shape("ctc", 150, 32, 5000, 20),
    "ocr": Shape("ctc", 40, 128, 97, 12),
    "bpe": Shape("ctc", 400, 32, 1024, 80),
    "long": Shape("ctc", 4000, 4, 32, 1000),
    "rnnt-small": Shape("rnnt", 197, 2, 64, 116),
    "rnnt-chars": Shape("rnnt", 150, 16, 28, 40),
    "rnnt-bpe": Shape("rnnt", 200, 4, 500, 50),
    "rnnt-5k": Shape("rnnt", 150, 2, 5000, 20),
}
# Words and number plates, where the cost of a call can outweigh its work.
SMALL_SHAPES = {
    "word-1": Shape("ctc", 26, 1, 37, 6),
    "word-8": Shape("ctc", 26, 8, 37, 6),
    "word-16": Shape("ctc", 30, 16, 97, 10),
    "plate-1": Shape("ctc", 15, 1, 37, 7),
    "plate-4": Shape("ctc", 18, 4, 68, 7),
    "plate-16": Shape("ctc", 18, 16, 68, 7),
    "rnnt-word": Shape("rnnt", 15, 1, 37, 4),
}
SHAPES = LARGE_SHAPES | SMALL_SHAPES | {"paddleocr": Shape("ctc", 40, 128, 18385, 25)}
HALF_TYPES = ("float16", "bfloat16")
VARIANTS = ("plain", "ragged", "peaked", "odd", "single", *HALF_TYPES)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Logits, (T, N, C) for CTC and (N, T, U + 1, C) for RNN-T. The blank is class 0."""

    kind: str
    logits: NDArray[Any]
    targets: NDArray[np.int32]  # Padded with 0.
    input_lengths: NDArray[np.int32]
    target_lengths: NDArray[np.int32]
    is_small: bool = False


Step = Callable[[], tuple[Any, Any]]


def _as_arrays(loss: Any, gradient: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.asarray(loss), np.asarray(gradient)


@dataclasses.dataclass(frozen=True)
class Contest:
    """Two ways to each loss and the gradient of their sum. Each waits for its result."""

    name: str
    ours: Step
    peer: Step | None
    # Not timed. Gives the gradient the layout of `Batch.logits`.
    to_numpy: Callable[[Any, Any], tuple[NDArray[Any], NDArray[Any]]] = _as_arrays
    # The float64 loss of what our side is given, where the framework has rounded the logits first.
    our_exact_loss: NDArray[Any] | None = None
    # Each sample's weight, where the steps return one reduced loss.
    weights: NDArray[Any] | None = None


def make_batch(shape: Shape, variant: str) -> Batch:
    """Normal(0, 1) float32 logits at full lengths, changed by `variant`:

    - ragged: all samples but the first are from half to full length.
    - peaked: one alignment's classes are raised by 25 over normal(0, 4), as in a trained model.
    - odd: one less frame, sample, class and label.
    - single: one sample.
    - float16, bfloat16: that type.
    """
    kind, frames, samples, classes, labels = dataclasses.astuple(shape)
    if variant == "odd":
        frames, samples, classes, labels = frames - 1, samples - 1, classes - 1, labels - 1
    if variant == "single":
        samples = 1
    rng = np.random.default_rng(0)
    kept = np.ones(samples)
    if variant == "ragged":
        kept[1:] = rng.uniform(0.5, 1, samples - 1)
    input_lengths, target_lengths = np.ceil(kept * [[frames], [labels]]).astype(np.int32)
    targets = rng.integers(1, classes, (samples, labels), np.int32)
    targets[np.arange(labels) >= target_lengths[:, None]] = 0
    rows = (frames, samples) if kind == "ctc" else (samples, frames, labels + 1)
    logits = rng.standard_normal((*rows, classes), np.float32)
    if variant == "peaked":
        logits *= 4
        for n, target in enumerate(targets):
            if kind == "ctc":
                logits[np.arange(frames), n, _ctc_path(target, frames, rng)] += 25
            else:
                due = np.sort(rng.integers(0, frames, labels))
                emits = np.arange(frames)[:, None] >= np.append(due, frames)
                best = np.where(emits, np.append(target, 0), 0)
                logits[n, np.arange(frames)[:, None], np.arange(labels + 1), best] += 25
    if variant == "bfloat16":
        importlib.import_module("ml_dtypes")  # Gives NumPy that name.
    if variant in HALF_TYPES:
        logits = logits.astype(variant)
    return Batch(
        kind, logits, targets, input_lengths, target_lengths, shape in SMALL_SHAPES.values()
    )


def _ctc_path(target: NDArray[np.int32], frames: int, rng: np.random.Generator) -> NDArray[Any]:
    shortest = np.insert(target, np.flatnonzero(np.diff(target) == 0) + 1, 0)
    path = np.zeros(frames, np.int32)
    path[np.sort(rng.choice(frames, len(shortest), replace=False))] = shortest
    return path
