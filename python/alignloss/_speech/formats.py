"""Writes timed words in each format. Whatever was text in the transcript stays text."""

from __future__ import annotations

import html
import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from praatio import textgrid

from .model import Time
from .transcript import CUE_TIMES, MARKUP, Kind, Transcript, Word

_STYLE_TAG = re.compile(r"(</?[biu]>)")  # Both kinds of subtitles have these.


class Cue(NamedTuple):
    start: int  # In milliseconds.
    end: int
    words: list[Word]


class Result(NamedTuple):
    name: str  # The recording's.
    seconds: float
    transcript: Transcript
    times: dict[Word, Time]

    def write(self, path: Path, form: str, cues: str | None) -> None:
        if form == "textgrid":
            return self._write_textgrid(path)
        if form in ("json", "ctm"):
            text = self._json() if form == "json" else self._ctm()
        elif form == self.transcript.format and cues != "words":
            text = self._retimed()
        else:
            by_lines = cues == "lines" or (not cues and self.transcript.format != "txt")
            text = self._subtitles(form, self._cues(by_lines))
        path.write_text(text, encoding="utf-8")

    def _json(self) -> str:
        words = []
        for word in self.transcript.words:
            if word.kind is not Kind.GAP and (text := self._plain([word])):
                time = [round(x, 3) for x in self.times[word]] if word in self.times else [None] * 3
                words.append({"text": text} | dict(zip(Time._fields, time)))
        return json.dumps({"words": words}, ensure_ascii=False, indent=1) + "\n"

    def _ctm(self) -> str:
        """White space parts its fields, and ;; would begin a comment."""
        name = re.sub(r"\s|^;", "_", self.name)
        return "".join(
            f"{name} 1 {start:.3f} {end - start:.3f} {'_'.join(self._plain([word]).split())} "
            f"{confidence:.3f}\n"
            for word, (start, end, confidence) in self.times.items()
        )

    def _write_textgrid(self, path: Path) -> None:
        """A tier's intervals cannot overlap, so a cue that has no room joins its neighbour."""
        grid = textgrid.Textgrid()
        for tier in ("words", "lines"):
            intervals: list[tuple[float, float, str]] = []
            for cue in self._cues(by_lines=tier == "lines"):
                start, end, text = cue.start / 1000, cue.end / 1000, self._plain(cue.words)
                if intervals and start < intervals[-1][1]:
                    start, _, before = intervals.pop()
                    text = f"{before} {text}"
                intervals.append((start, end, " ".join(text.split())))
            grid.addTier(
                textgrid.IntervalTier(tier, intervals, 0, self.seconds), reportingMode="silence"
            )
        grid.save(str(path), "long_textgrid", includeBlankSpaces=True, reportingMode="silence")

    def _subtitles(self, form: str, cues: list[Cue]) -> str:
        blocks = [
            f"{number}\n{_times(cue, form)}\n{self._escaped(cue.words, form)}\n"
            for number, cue in enumerate(cues, 1)
        ]
        return "\n".join(["WEBVTT\n"] * (form == "vtt") + blocks)

    def _retimed(self) -> str:
        """Only the times change, so that styles, positions and notes are kept."""
        cues = {cue.words[0].line: cue for cue in self._cues(by_lines=True, splits_at_gaps=False)}
        numbers, form = itertools.count(1), self.transcript.format

        def new_times(old: re.Match[str]) -> str:
            return _times(cue, form) if (cue := cues.get(next(numbers))) else old[0]

        return CUE_TIMES.sub(new_times, self.transcript.text).rstrip() + "\n"

    def _cues(self, by_lines: bool, splits_at_gaps: bool = True) -> list[Cue]:
        """Unspoken text joins a word of its line. A line of nothing else gets the pause."""
        groups: list[list[Word]] = []
        runs = itertools.groupby(
            self.transcript.words, lambda x: (x.line, splits_at_gaps and x.kind is Kind.GAP)
        )
        for run in (list(words) for (_, is_gap), words in runs if not is_gap):
            ends = [] if by_lines else [i + 1 for i, word in enumerate(run) if word in self.times]
            groups += [run[i:j] for i, j in itertools.pairwise([0, *ends[:-1], len(run)])]

        spoken = [[self.times[word] for word in group if word in self.times] for group in groups]
        spans: list[tuple[float, float]] = []
        for is_spoken, alike in itertools.groupby(spoken, bool):
            if is_spoken:
                spans += [(times[0].start, times[-1].end) for times in alike]
                continue
            after = len(spans) + len(list(alike))
            start = spans[-1][1] if spans else 0
            end = spoken[after][0].start if after < len(spoken) else self.seconds
            spans += itertools.pairwise(np.linspace(start, end, after - len(spans) + 1).tolist())
        return [
            Cue(round(1000 * start), max(round(1000 * end), round(1000 * start) + 1), words)
            for (start, end), words in zip(spans, groups)
        ]

    def _plain(self, words: list[Word]) -> str:
        return self._without_markup("".join(word.text for word in words)).strip()

    def _without_markup(self, text: str) -> str:
        """In a text file, what looks like markup is text."""
        form = self.transcript.format
        text = text if form == "txt" else MARKUP.sub("", text)
        return html.unescape(text) if form == "vtt" else text

    def _escaped(self, words: list[Word], form: str) -> str:
        text = "".join(word.text for word in words).strip()
        parts = [text] if self.transcript.format == "txt" else _STYLE_TAG.split(text)
        parts[::2] = [_escape(self._without_markup(part), form) for part in parts[::2]]
        return re.sub(r"\n\s*\n", "\n", "".join(parts)).strip()


def _escape(text: str, form: str) -> str:
    text = html.escape(text, quote=False) if form == "vtt" else text
    # SRT has no escapes, so an invisible word joiner breaks up what would be read as markup.
    markup = r"(\\|<(?=[\w/])|--(?=>)|&(?=#?\w+;))" if form == "srt" else r"(\\)"
    return re.sub(markup, "\\1\u2060", text)


def _times(cue: Cue, form: str) -> str:
    return " --> ".join(clock(x, "," if form == "srt" else ".") for x in (cue.start, cue.end))


def clock(milliseconds: int, point: str = ".") -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"
