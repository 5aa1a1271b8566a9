"""From any audio or video file to the samples that a model takes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_SHORTEST_SECONDS = 0.1


class TooLong(ValueError):
    pass


def read_audio(path: Path, rate: int, most_seconds: float = math.inf) -> Samples:
    """Mono. Reading stops as soon as the recording turns out to be too long."""
    try:
        # With no protocol allowed, a playlist cannot make the decoder open anything else.
        options = {"protocol_whitelist": "none"}
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise ValueError(f"{path} is not audio, and has no sound track")
            stream = container.streams.best("audio")
            # A video's sound may begin after its picture.
            delay = (stream.start_time or 0) * stream.time_base - (container.start_time or 0) / 1e6
            parts = [np.zeros(round(np.clip(delay, 0, 3600) * rate), np.float32)]
            frames = _frames(container.demux(stream), most_seconds)
            # Files that were joined may differ in their form.
            for _, run in itertools.groupby(
                frames, lambda x: (x.format.name, x.layout.name, x.rate)
            ):
                parts.append(_mix(_resample(run, rate)))
    except av.FFmpegError as error:
        raise ValueError(f"{path} is not audio that can be read: {error.strerror}") from None
    samples = np.concatenate(parts)
    if len(samples) < _SHORTEST_SECONDS * rate:
        raise ValueError(f"{path} is shorter than {_SHORTEST_SECONDS} s")
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} has samples that are NaN or infinite")
    if not samples.any():
        raise ValueError(f"{path} is silent")
    return samples


def _frames(packets: Iterable[Any], most_seconds: float) -> Iterator[Any]:
    seconds = 0.0
    for packet in packets:
        with contextlib.suppress(av.InvalidDataError):  # Such as the tags between two MP3s.
            for frame in packet.decode():
                if (seconds := seconds + frame.samples / frame.rate) > most_seconds:
                    raise TooLong
                yield frame


def _resample(frames: Iterable[Any], rate: int) -> Samples:
    """(samples, channels)"""
    resampler = av.AudioResampler("flt", rate=rate)
    blocks = (x for frame in itertools.chain(frames, [None]) for x in resampler.resample(frame))
    arrays = [x.to_ndarray().reshape(x.samples, -1) for x in blocks]
    return np.concatenate(arrays or [np.zeros((0, 1))], dtype=np.float32)


def _mix(channels: Samples) -> Samples:
    """A channel in opposite phase to the loudest is turned over, or the two would cancel."""
    products = channels.T @ channels
    signs = np.where(products[products.diagonal().argmax()] < 0, -1, 1)
    return channels @ (signs / len(signs)).astype(np.float32)
