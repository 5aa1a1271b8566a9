"""From text or subtitles, as people type them, to words that may be spoken."""

from __future__ import annotations

import dataclasses
import enum
import html
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from .subtitles import MARKUP, Cue, find_cues, format_of
from .text import cleaned, read_text

ENDINGS = (".txt", ".lab", ".srt", ".vtt")

_NEVER_SPOKEN = re.compile(rf"{MARKUP.pattern}|\[[^\[\]]*\]")
# What may be a speaker's name, a time, a list's number or a stage direction.
_PERHAPS_SPOKEN = re.compile(
    r"^[^\w\n]*(?:(?:[^\s:]+ +){0,3}[^\s:]+ ?:(?!\d)|\w{1,8}\uff1a|\d+(?::\d\d)+\S*|\d+[.)](?= ))"
    r"|\([^()]*\)|\uff08[^\uff08\uff09]*\uff09|\*\w[^*]*\*",
    re.MULTILINE,
)
# A dash, an ellipsis or a name's colon ends a word too. Each keeps the space that follows it.
_WORD = re.compile(r"\S+?(?:\s+|$|(?:(?<=--|\.\.|[^\W\d]:)|(?<=[\u2013\u2014\u2026]))(?=\w))")
# The scripts that put no space between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_UNSPACED = re.compile(
    "[\u0e01-\u0e4e\u0e81-\u0ecf\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3040-\u30ff"
    "\u3400-\u9fff\uf900-\ufaff\uff66-\uff9d\U00020000-\U000323af]"
)
_HIDDEN = "\0"


class Kind(enum.Enum):
    SPOKEN = enum.auto()
    PERHAPS_SPOKEN = enum.auto()  # The recording decides.
    ECHO = enum.auto()  # Rolling captions show a row again. It too may be spoken after all.
    UNSPOKEN = enum.auto()
    GAP = enum.auto()  # Speech that the text leaves out.


@dataclasses.dataclass(frozen=True, eq=False)
class Word:
    text: str  # As typed, with the space after it.
    said: str  # Without markup.
    kind: Kind
    line: int  # From 1. In subtitles, the cue's number.
    row: int  # Within a cue, from 0.
    is_joined: bool  # To the word before it, in a script with no spaces.

    @property
    def place(self) -> tuple[int, int]:
        return self.line, self.row


@dataclasses.dataclass(frozen=True)
class Transcript:
    text: str
    format: str  # "txt", "srt" or "vtt".
    words: list[Word]  # In the order of speaking.
    cues: list[Cue]

    def orders(self) -> list[Transcript]:
        """If cues are out of order, either their places or their times may be what is wrong."""
        if not self.cues:
            return [self]
        words = sorted(self.words, key=lambda word: self.cues[word.line - 1].start)
        return [dataclasses.replace(self, words=words), self] if words != self.words else [self]

    def plain(self, words: Iterable[Word]) -> str:
        return self.without_markup("".join(word.text for word in words)).strip()

    def without_markup(self, text: str) -> str:
        """In a text file, what looks like markup is text."""
        text = text if self.format == "txt" else MARKUP.sub("", text)
        return html.unescape(text) if self.format == "vtt" else text


def transcript_of(text: str | os.PathLike[str], encoding: str | None = None) -> Transcript:
    """A string is the text itself, unless it is plainly a file's name."""
    if not isinstance(text, str | os.PathLike):
        raise TypeError(f"text must be a string or a path, not a {type(text).__name__}")
    if isinstance(text, str) and not _is_name_of_file(text):
        return _parse(cleaned(text), "", "the text")
    return _parse(read_text(Path(text), encoding), Path(text).suffix, os.fspath(text))


def _is_name_of_file(text: str) -> bool:
    return text.lower().endswith(ENDINGS) and (len(text.split()) == 1 or os.path.isfile(text))


def _parse(text: str, ending: str, source: str) -> Transcript:
    form = format_of(text, ending)
    cues = [] if form == "txt" else find_cues(text, form, source)
    words: list[Word] = []
    before: list[str] = []
    for number, line in enumerate([text[cue.text] for cue in cues] or text.split("\n"), 1):
        rows = [row for row in (" ".join(x.split()) for x in line.split("\n")) if row]
        shown = [MARKUP.sub("", row).strip() for row in rows] if cues else []
        echoes = max(n for n in range(len(shown) + 1) if not n or shown[:n] == before[-n:])
        words += _words(number, "\n".join(rows), form, echoes)
        before = shown
    if not any(word.kind in (Kind.SPOKEN, Kind.PERHAPS_SPOKEN) for word in words):
        raise ValueError(f"{source} has no words")
    return Transcript(text, form, words, cues)


def _words(number: int, line: str, form: str, echoes: int) -> Iterator[Word]:
    visible = _NEVER_SPOKEN.sub(lambda x: _HIDDEN * len(x[0]), line)
    spaced = visible.replace(_HIDDEN, " ")
    is_doubtful = [False] * len(line)
    for match in _PERHAPS_SPOKEN.finditer(spaced):
        is_doubtful[match.start() : match.end()] = [True] * len(match[0])
    row = 0
    for match in _WORD.finditer(visible):
        for start, end in itertools.pairwise(_cuts(visible, *match.span())):
            said = visible[start:end].replace(_HIDDEN, "").strip()
            said = html.unescape(said) if form == "vtt" else said
            if not any(map(is_speakable, said)):
                kind = Kind.GAP if "*" in said and _HIDDEN not in match[0] else Kind.UNSPOKEN
            else:
                first = next(i for i in range(start, end) if visible[i] != _HIDDEN)
                kind = Kind.PERHAPS_SPOKEN if is_doubtful[first] else Kind.SPOKEN
            kind = Kind.ECHO if row < echoes else kind
            yield Word(line[start:end], said, kind, number, row, start > match.start())
            row += line.count("\n", start, end)


def words_of(text: str) -> list[str]:
    """For text that has no marks, such as a model's."""
    return [x[i:j] for x in text.split() for i, j in itertools.pairwise(_cuts(x, 0, len(x)))]


def _cuts(text: str, start: int, end: int) -> list[int]:
    """Where there are no spaces, each letter is a word, with its accents and its punctuation."""
    if not _UNSPACED.search(text, start, end):
        return [start, end]
    cuts = [start]
    letters = [i for i in range(start, end) if is_speakable(text[i])]
    for before, cut in itertools.pairwise(letters):
        if _UNSPACED.match(text[before]) or _UNSPACED.match(text[cut]):
            while unicodedata.category(text[cut - 1]) in ("Ps", "Pi"):  # It opens a quotation.
                cut -= 1
            cuts.append(cut)
    return [*cuts, end]


def is_speakable(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LN" or category == "Sc" or character in "&%+@°§\ufffd"
