"""Writes timed words in each format. Whatever was text in the transcript stays text."""

from __future__ import annotations

import contextlib
import html
import itertools
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import ENDINGS_IN_WORDS, FORMATS
from .subtitles import INNER_TIME, clock
from .timing import Timing
from .transcript import Kind, Word

_STYLE_TAG = re.compile(r"(</?[biu]>)")  # Both kinds of subtitles have these.


class Cue(NamedTuple):
    start: int  # In milliseconds.
    end: int
    words: list[Word]


def format_of(path: Path) -> str:
    if (form := path.suffix[1:].lower()) not in FORMATS:
        raise ValueError(f"the output, {path}, must end in {ENDINGS_IN_WORDS}")
    return form


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file of the same name elsewhere, which takes this one's place if all goes well."""
    # Not tempfile's folder: on Windows a file that was made there stays closed to other users.
    (folder := path.parent / f"draft-{uuid.uuid4().hex[:8]}").mkdir(parents=True)
    try:
        yield (draft := folder / path.name)
        draft.replace(path)
    finally:
        shutil.rmtree(folder)


class Document(NamedTuple):
    name: str  # The recording's.
    audio: Path | None
    is_first_track: bool
    timing: Timing
    summary: dict[str, Any]

    def write(self, path: Path, cues: str | None) -> None:
        form, given = format_of(path), self.timing.transcript.format
        if cues not in (None, "words", "lines"):
            raise ValueError(f"cues is {cues!r}, but must be 'words' or 'lines'")
        if form == "textgrid":
            return self._write_textgrid(path)
        if form == "json":
            text = json.dumps(self.summary, ensure_ascii=False, indent=1) + "\n"
        elif form in ("jsonl", "ctm"):
            text = self.manifest() if form == "jsonl" else self._ctm()
        elif form == given and cues != "words":
            text = self._retimed()
        else:
            by_lines = cues == "lines" or (not cues and given != "txt")
            text = self._subtitles(form, self._cues(by_lines))
        path.write_text(text, encoding="utf-8", newline="")

    def manifest(self) -> str:
        """NeMo's form. It is for training, so a row's text is only what is spoken."""
        if self.audio is None:
            raise ValueError("a manifest names the recording's file: give it as write's `audio`")
        if not self.is_first_track:
            raise ValueError(
                f"a manifest cannot name a sound track: save that of {self.audio} alone"
            )
        times, rows = self.timing.times, []
        for run in self._runs(self.timing.transcript.words):
            if words := [word for word in run if word in times]:
                start, end = round(times[words[0]].start, 3), times[words[-1]].end
                text = "".join(" " * (not word.is_joined) + word.said for word in words)
                row = {
                    "audio_filepath": str(self.audio),
                    "offset": start,
                    "duration": round(end - start, 3),
                    "text": " ".join(text.split()),
                    "confidence": self.timing.confidence_of(words),
                }
                rows.append(json.dumps(row) + "\n")  # In ASCII, as NeMo reads it in the locale's.
        return "".join(rows)

    def _ctm(self) -> str:
        """White space parts its fields, and ;; would begin a comment."""
        name = re.sub(r"\s|^;", "_", self.name)
        return "".join(
            f"{name} 1 {start:.3f} {end - start:.3f} {'_'.join(self._plain([word]).split())} "
            f"{confidence:.3f}\n"
            for word, (start, end, confidence) in self.timing.times.items()
        )

    def _write_textgrid(self, path: Path) -> None:
        """A tier's intervals cannot overlap, so a cue that has no room joins its neighbour."""
        from praatio import textgrid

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
                textgrid.IntervalTier(tier, intervals, 0, self.timing.seconds),
                reportingMode="silence",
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
        transcript = self.timing.transcript
        lines = [list(x) for _, x in itertools.groupby(transcript.words, lambda word: word.line)]
        text, parts, done = transcript.text, [], 0
        for cue in sorted(self._timed(lines), key=lambda cue: cue.words[0].line):
            _, times, body = transcript.cues[cue.words[0].line - 1]
            inner = self._inner_times(cue)
            parts += [text[done : times.start], _times(cue, transcript.format)]
            pieces = INNER_TIME.split(text[times.stop : body.stop])
            parts += itertools.chain(*itertools.zip_longest(pieces, inner, fillvalue=""))
            done = body.stop
        return "".join([*parts, text[done:]]).rstrip() + "\n"

    def _inner_times(self, cue: Cue) -> Iterator[str]:
        """Each says when the text after it begins. They must rise, and stay within the cue."""
        times, latest = self.timing.times, cue.start
        for i, word in enumerate(cue.words):
            for tag in INNER_TIME.finditer(word.text):
                before, after = (
                    sum(map(str.isalnum, self.timing.transcript.without_markup(x)))
                    for x in (word.text[: tag.start()], word.text[tag.end() :])
                )
                if word in times and after:
                    start, end, _ = times[word]
                    seconds = start + (end - start) * before / (before + after)
                else:
                    later = (times[x].start for x in cue.words[i + 1 :] if x in times)
                    seconds = next(later, cue.end / 1000)
                latest = min(max(round(1000 * seconds), latest + 1), cue.end - 1)
                yield f"<{clock(latest)}>"

    def _cues(self, by_lines: bool) -> list[Cue]:
        """A mark joins a word of its line. A line that nobody speaks gets no cue."""
        timing = self.timing
        left_out = {word.line for word in timing.unheard} - {word.line for word in timing.times}
        groups: list[list[Word]] = []
        for run in self._runs([x for x in timing.shown_words() if x.line not in left_out]):
            ends = [] if by_lines else [i + 1 for i, word in enumerate(run) if word in timing.times]
            groups += [run[i:j] for i, j in itertools.pairwise([0, *ends[:-1], len(run)])]
        return self._timed(groups)

    def _runs(self, words: list[Word]) -> list[list[Word]]:
        """The lines, each cut where it has a star."""
        runs = itertools.groupby(words, lambda x: (x.line, x.kind is Kind.GAP))
        return [list(run) for (_, is_gap), run in runs if not is_gap]

    def _timed(self, groups: list[list[Word]]) -> list[Cue]:
        """Groups with no spoken word share the pause where they lie."""
        times = self.timing.times
        spoken = [[times[word] for word in group if word in times] for group in groups]
        spans: list[tuple[float, float]] = []
        for is_spoken, alike in itertools.groupby(spoken, bool):
            if is_spoken:
                spans += [(own[0].start, own[-1].end) for own in alike]
                continue
            after = len(spans) + len(list(alike))
            start = spans[-1][1] if spans else 0
            end = spoken[after][0].start if after < len(spoken) else self.timing.seconds
            spans += itertools.pairwise(np.linspace(start, end, after - len(spans) + 1).tolist())
        return [
            Cue(round(1000 * start), max(round(1000 * end), round(1000 * start) + 1), words)
            for (start, end), words in zip(spans, groups)
        ]

    def _plain(self, words: list[Word]) -> str:
        return self.timing.transcript.plain(words)

    def _escaped(self, words: list[Word], form: str) -> str:
        transcript = self.timing.transcript
        text = "".join(word.text for word in words).strip()
        parts = [text] if transcript.format == "txt" else _STYLE_TAG.split(text)
        parts[::2] = [_escape(transcript.without_markup(part), form) for part in parts[::2]]
        return re.sub(r"\n\s*\n", "\n", "".join(parts)).strip()


def _escape(text: str, form: str) -> str:
    text = html.escape(text, quote=False) if form == "vtt" else text
    # SRT has no escapes, so an invisible word joiner breaks up what would be read as markup.
    markup = r"(\\|<(?=[\w/])|--(?=>)|&(?=#?\w+;))" if form == "srt" else r"(\\)"
    return re.sub(markup, "\\1\u2060", text)


def _times(cue: Cue, form: str) -> str:
    return " --> ".join(clock(x, "," if form == "srt" else ".") for x in (cue.start, cue.end))
