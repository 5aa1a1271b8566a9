"""What an alignment gives to its caller."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import formats, transcript
from .recording import Recording
from .subtitles import clock
from .timing import Timing

_FEWEST_SWALLOWED_LETTERS = 12


class Word(NamedTuple):
    """A word as it was typed. Its times are in seconds, and None if it is not spoken."""

    text: str
    start: float | None
    end: float | None
    confidence: float | None


class Line(NamedTuple):
    """A line of a text, or a cue of subtitles. Its numbers are None if it is not spoken."""

    text: str
    start: float | None
    end: float | None
    confidence: float | None
    words: list[Word]


class Gap(NamedTuple):
    """Speech that the text leaves out, in seconds."""

    start: float
    end: float


class Result:
    """When each part of a transcript is spoken.

    Attributes:
        lines: A `Line` for each line or cue that has text, in the order of speaking.
        words: The words of all lines.
        gaps: A `Gap` for each stretch of speech that the text leaves out.
        warnings: What to check by ear, as sentences.
    """

    def __init__(self, timing: Timing, recording: Recording | None) -> None:
        # The samples may be large, and a picture holds on to the model's scores.
        self._timing = timing._replace(placement=timing.placement._replace(draw=None))
        self._path = recording.path.absolute() if recording and recording.path else None
        self._is_first_track = not recording or recording.is_first_track
        self.lines = [
            line
            for _, words in itertools.groupby(timing.shown_words(), lambda word: word.line)
            if (line := self._line(list(words))).words
        ]
        self.words = [word for line in self.lines for word in line.words]
        self.gaps = [Gap(round(start, 3), round(end, 3)) for start, end in timing.gaps]
        self.warnings = [*(recording.warnings if recording else ()), *_warnings(timing)]

    def __repr__(self) -> str:
        return f"Result(lines={self.lines}, gaps={self.gaps}, warnings={self.warnings})"

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        cues: str | None = None,
        audio: str | os.PathLike[str] | None = None,
    ) -> None:
        """Writes a .json, .jsonl, .vtt, .srt, .ctm or .TextGrid file, whole or not at all.

        Args:
            cues: Whether a subtitle holds "words" or "lines". By default words, unless the
                transcript is itself subtitles.
            audio: The recording's file, if it was given as samples. A .jsonl manifest needs it.
        """
        path = Path(path)
        formats.format_of(path)
        with formats.draft_of(path) as draft:
            self._document(audio, path).write(draft, cues)

    def _document(self, audio: str | os.PathLike[str] | None, path: Path) -> formats.Document:
        source = self._path if audio is None else Path(audio).absolute()
        summary = {
            "words": [word._asdict() for word in self.words],
            "lines": [dict(zip(Word._fields, line)) for line in self.lines],
            "gaps": [gap._asdict() for gap in self.gaps],
            "warnings": self.warnings,
        }
        name = (source or path).stem
        is_readable = self._is_first_track or audio is not None
        return formats.Document(name, source, is_readable, self._timing, summary)

    def _line(self, typed: list[transcript.Word]) -> Line:
        timing, words = self._timing, []
        for word in typed:
            if word.kind is not transcript.Kind.GAP and (text := timing.transcript.plain([word])):
                time = timing.times.get(word)
                words.append(
                    Word(text, *(round(x, 3) for x in time))
                    if time
                    else Word(text, None, None, None)
                )
        text = timing.transcript.plain(typed)
        if not (spoken := [word for word in words if word.start is not None]):
            return Line(text, None, None, None, words)
        return Line(text, spoken[0].start, spoken[-1].end, timing.confidence_of(typed), words)


def _warnings(timing: Timing) -> list[str]:
    unit = "line" if timing.transcript.format == "txt" else "cue"
    found = []
    for start, end in timing.placement.doubts:
        near = [
            word for word, x in timing.times.items() if x.end > start - 0.2 and x.start < end + 0.2
        ]
        place = (
            f"from {unit} {near[0].line}, {_quote(near)}" if near else "where the text has no words"
        )
        times = " to ".join(clock(round(1000 * x))[:-2] for x in (start, end))
        found.append(f"low confidence at {times}, {place}. Check the transcript there.")
    for word, letters in timing.extra_letters.items():
        if letters >= _FEWEST_SWALLOWED_LETTERS:
            time = clock(round(1000 * timing.times[word].end))[:-2]
            found.append(
                f"low confidence at {time}: {unit} {word.line} lacks speech at {_quote([word])}."
            )
    if timing.unheard:
        numbers = sorted({word.line for word in timing.unheard})
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        listed = ", ".join(
            f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs
        )
        first = [word for word in timing.unheard if word.line == timing.unheard[0].line]
        found.append(
            f"text in {unit}{'s' * (len(numbers) > 1)} {listed} is not heard, and has no times. "
            f"It begins {_quote(first)}."
        )
    if len(timing.unspelled) > max(len(timing.times) / 4, 3):
        found.append(
            f"the model cannot spell {len(timing.unspelled)} of {len(timing.times)} words, such as "
            f"{timing.unspelled[0].said!r}. Try another model."
        )
    return found


def _quote(words: list[transcript.Word]) -> str:
    said = [word.said for word in words]
    return '"' + " ".join(said if len(said) < 10 else [*said[:4], "...", *said[-4:]]) + '"'
