"""A recording's samples, and how an array of any usual form becomes them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_SHORTEST_SECONDS = 0.1
_MOST_CHANNELS = 64


class Recording(NamedTuple):
    samples: Samples  # Mono.
    rate: int
    path: Path | None = None
    warnings: tuple[str, ...] = ()
    is_first_track: bool = True

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


def from_samples(values: Any, rate: int | None) -> Recording:
    if rate is None:
        raise ValueError("samples need their rate, such as rate=16000")
    if not 1000 <= rate <= 1_000_000 or rate != int(rate):
        raise ValueError(f"rate is {rate}, but must be a whole number of samples a second")
    array = as_array(values)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise ValueError(
            f"audio must be a path, or numbers with one axis for time and at most one for "
            f"channels. It has shape {array.shape} and type {array.dtype}"
        )
    channels = array[:, None] if array.ndim == 1 else max(array, array.T, key=len)
    if channels.shape[1] > _MOST_CHANNELS:
        raise ValueError(f"audio has shape {array.shape}, which is no recording's samples")
    floats = channels.astype(np.float32, copy=False)
    if array.dtype.kind != "f":
        half = 2.0 ** (8 * array.dtype.itemsize - 1)
        floats = floats / half - (array.dtype.kind == "u")
    require_sound(floats, rate, "the audio")
    return Recording(mixed(floats), int(rate))


def as_array(values: Any) -> NDArray[Any]:
    """Also of a PyTorch tensor with a gradient, on a GPU, or in a type that NumPy lacks."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def require_sound(samples: Samples, rate: int, source: str) -> None:
    if len(samples) < _SHORTEST_SECONDS * rate:
        raise ValueError(f"{source} is shorter than {_SHORTEST_SECONDS} s")
    if not np.isfinite(samples).all():
        raise ValueError(f"{source} has samples that are NaN or infinite")
    if not samples.any():
        raise ValueError(f"{source} is silent")


def mixed(channels: Samples) -> Samples:
    """A channel in opposite phase to the loudest is turned over, or the two would cancel."""
    products = channels.T @ channels
    signs = np.where(products[products.diagonal().argmax()] < 0, -1, 1)
    return channels @ (signs / len(signs)).astype(np.float32)
