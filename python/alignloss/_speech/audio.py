"""From any audio or video file to the samples that a model takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from .language import is_same_language
from .recording import Recording, Samples, mixed, require_sound
from .subtitles import clock

_JITTER_SECONDS = 0.03  # Containers round their timestamps, and codecs overlap their frames.
_LONGEST_HOLE_SECONDS = 3600  # A longer jump is another clock, as where broadcasts were joined.


class TooLong(ValueError):
    pass


def read_audio(
    path: Path,
    rate: int | None,
    most_seconds: float = math.inf,
    language: str | None = None,
    track: int | None = None,
) -> Recording:
    """Reading stops as soon as the recording turns out to be too long."""
    try:
        # With no protocol allowed, a playlist cannot make the decoder open anything else.
        options = {"protocol_whitelist": "none"}
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            stream = _choose_track(path, container.streams, language, track)
            rate = rate or stream.rate
            timeline = _Timeline((container.start_time or 0) / 1e6, most_seconds)
            parts = [np.zeros(0, np.float32)]
            # Files that were joined may differ in their form.
            for (silence, *_), run in itertools.groupby(
                timeline.frames(container.demux(stream)),
                lambda x: (timeline.silence, x.format.name, x.layout.name, x.rate),
            ):
                parts.append(np.zeros(timeline.samples_to_add(silence, rate), np.float32))
                parts.append(mixed(_resample(run, rate)))
            is_first_track = stream.index == container.streams.audio[0].index
    except av.FFmpegError as error:
        raise ValueError(f"{path} is not audio that can be read: {error.strerror}") from None
    samples = np.concatenate(parts)
    require_sound(samples, rate, str(path))
    return Recording(samples, rate, path, timeline.warnings(), is_first_track)


def resampled(recording: Recording, rate: int) -> Recording:
    if recording.rate == rate:
        return recording
    frame = av.AudioFrame.from_ndarray(recording.samples[None], "flt", "mono")
    frame.rate = recording.rate
    return recording._replace(samples=mixed(_resample([frame], rate)), rate=rate)


def _choose_track(path: Path, streams: Any, language: str | None, track: int | None) -> Any:
    if not (tracks := streams.audio):
        raise ValueError(f"{path} is not audio, and has no sound track")
    if track is not None:
        if not 1 <= track <= len(tracks):
            listed = ", ".join(f"{i} ({x.language or 'untagged'})" for i, x in enumerate(tracks, 1))
            raise ValueError(f"{path} has no sound track {track}, only {listed}")
        return tracks[track - 1]
    best = streams.best("audio")
    tagged = (x for x in (best, *tracks) if language and is_same_language(x.language, language))
    return next(tagged, best)


class _Timeline:
    """Keeps each frame at its timestamp, by counting the silence that must come before it."""

    def __init__(self, origin: float, most_seconds: float) -> None:
        self._origin, self._most_seconds = origin, most_seconds
        self._seconds = 0.0  # Up to the end of the latest frame.
        self.silence = 0.0  # Of those.
        self._added = 0
        self._damage: list[float] = []

    def frames(self, packets: Iterable[Any]) -> Iterator[Any]:
        decoded: Iterable[Any] = itertools.chain(self._decode(packets), [None])
        for frame, following in itertools.pairwise(decoded):
            length = frame.samples / frame.rate
            hole = self._lead(frame)
            # A timestamp that the next one contradicts is itself damaged.
            if following is not None and abs(self._lead(following) - length - hole) > abs(hole) / 2:
                hole = 0
            if _JITTER_SECONDS < hole < _LONGEST_HOLE_SECONDS:
                if self._seconds and hole > 0.5:  # A video's sound may well begin late.
                    self._damage.append(self._seconds)
                self.silence += hole
                self._seconds += hole
            elif abs(hole) > 1:
                self._origin += hole
            self._seconds += length
            if self._seconds > self._most_seconds:
                raise TooLong
            yield frame

    def samples_to_add(self, silence: float, rate: int) -> int:
        added, self._added = self._added, round(silence * rate)
        return self._added - added

    def warnings(self) -> tuple[str, ...]:
        if not self._damage:
            return ()
        first = clock(round(1000 * min(self._damage)))[:-2]
        return (f"the sound is damaged or missing, first at {first}. Check the times after that.",)

    def _lead(self, frame: Any) -> float:
        return 0.0 if frame.time is None else float(frame.time) - self._origin - self._seconds

    def _decode(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            try:
                yield from packet.decode()
            except av.FFmpegError:
                # Two MP3s that were joined have their tags between them.
                if not any(tag in bytes(packet) for tag in (b"ID3", b"TAG")):
                    self._damage.append(self._seconds)


def _resample(frames: Iterable[Any], rate: int) -> Samples:
    """(samples, channels)"""
    resampler = av.AudioResampler("flt", rate=rate)
    blocks = (x for frame in itertools.chain(frames, [None]) for x in resampler.resample(frame))
    arrays = [x.to_ndarray().reshape(x.samples, -1) for x in blocks]
    return np.concatenate(arrays or [np.zeros((0, 1))], dtype=np.float32)
