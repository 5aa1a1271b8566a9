"""From text or subtitles, as people save and type them, to words that may be spoken."""

from __future__ import annotations

import dataclasses
import enum
import html
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .language import shortest_code

_LANGUAGES_OF_CP1252 = (
    "ca",
    "da",
    "de",
    "en",
    "es",
    "fi",
    "fr",
    "is",
    "it",
    "nl",
    "no",
    "pt",
    "sv",
)
_DOCUMENTS = ".ass .ctm .doc .docx .htm .html .json .odt .pages .pdf .rtf .sbv .ssa .textgrid .xml"

_TIME = r"(?:\d+:)?\d\d?:\d\d?[.,]\d{1,3}"
CUE_TIMES = re.compile(rf"^[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}", re.MULTILINE)
MARKUP = re.compile(r"</?[A-Za-z][^<>\n]*>|<[\d:.]+>|\{\\[^{}\n]*\}")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")
_NEVER_SPOKEN = re.compile(rf"{MARKUP.pattern}|\[[^\[\]]*\]")
# What may be a speaker's name, a time, a list's number or a stage direction.
_PERHAPS_SPOKEN = re.compile(
    r"^[^\w\n]*(?:(?:[^\s:]+ +){0,3}[^\s:]+ ?:(?!\d)|\d+(?::\d\d)+\S*|\d+[.)](?= ))"
    r"|\([^()]*\)|\*\w[^*]*\*",
    re.MULTILINE,
)
# A dash, an ellipsis or a name's colon ends a word too. Each keeps the space that follows it.
_WORD = re.compile(r"\S+?(?:\s+|$|(?:(?<=--|\.\.|[^\W\d]:)|(?<=[\u2013\u2014\u2026]))(?=\w))")
_HIDDEN = "\0"


class Kind(enum.Enum):
    SPOKEN = enum.auto()
    PERHAPS_SPOKEN = enum.auto()  # The recording decides.
    UNSPOKEN = enum.auto()
    GAP = enum.auto()  # Speech that the text leaves out.


@dataclasses.dataclass(frozen=True, eq=False)
class Word:
    text: str  # As typed, with the space after it.
    said: str  # Without markup.
    kind: Kind
    line: int  # From 1. In subtitles, the cue's number.


@dataclasses.dataclass(frozen=True)
class Transcript:
    text: str
    format: str  # "txt", "srt" or "vtt".
    words: list[Word]


def read_text(path: Path, language: str | None = "en") -> str:
    """With no terminal codes or control characters, and with plain line ends."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32.
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
        # Nothing in a file tells Windows-1252 from the code page of another alphabet.
        if shortest_code(language or "und") not in _LANGUAGES_OF_CP1252 or "\ufffd" in text:
            raise ValueError(f"{path} is not plain text in Unicode: save it in UTF-8") from None
    if "\0" in text.rstrip("\0") or path.suffix.lower() in _DOCUMENTS.split():
        raise ValueError(f"{path} is not plain text: save it as a .txt file in UTF-8")
    text = "\n".join(_TERMINAL_CODES.sub("", text).splitlines())
    return re.sub(r"[\0-\x08\x0e-\x1f\x7f-\x9f\ufeff]", "", text)


def read_transcript(path: Path, language: str | None) -> Transcript:
    text = read_text(path, language)
    _, *cues = CUE_TIMES.split(text)
    if not cues and path.suffix.lower() in (".srt", ".vtt"):
        raise ValueError(f"{path} has no cue with times like 00:00:01,000 --> 00:00:02,000")
    form = "txt" if not cues else "vtt" if text.lstrip().startswith("WEBVTT") else "srt"
    lines = [_text_of_cue(x, form) for x in cues] or text.split("\n")
    words = [word for place in enumerate(lines, 1) for word in _words(*place, form)]
    if not any(word.kind in (Kind.SPOKEN, Kind.PERHAPS_SPOKEN) for word in words):
        raise ValueError(f"{path} has no words")
    return Transcript(text, form, words)


def _text_of_cue(after_times: str, form: str) -> str:
    """In WebVTT it ends at an empty line. In SRT it runs on to the next cue's number."""
    end = r"\n[ \t]*\n.*" if form == "vtt" else r"\n[ \t]*\d+[ \t]*\n\Z"
    is_last_line = form == "srt" and re.fullmatch(r"[^\n]*\n\d+\s*", after_times)
    kept = after_times if is_last_line else re.sub(end, "", after_times, flags=re.DOTALL)
    return kept.partition("\n")[2]


def _words(number: int, line: str, form: str) -> Iterator[Word]:
    line = "\n".join(filter(None, (" ".join(row.split()) for row in line.split("\n"))))
    visible = _NEVER_SPOKEN.sub(lambda x: _HIDDEN * len(x[0]), line)
    spaced = visible.replace(_HIDDEN, " ")
    is_doubtful = [False] * len(line)
    for match in _PERHAPS_SPOKEN.finditer(spaced):
        is_doubtful[match.start() : match.end()] = [True] * len(match[0])
    for match in _WORD.finditer(visible):
        said = match[0].replace(_HIDDEN, "").strip()
        said = html.unescape(said) if form == "vtt" else said
        if not any(map(is_speakable, said)):
            kind = Kind.GAP if "*" in said and _HIDDEN not in match[0] else Kind.UNSPOKEN
        else:
            first = next(i for i in range(*match.span()) if visible[i] != _HIDDEN)
            kind = Kind.PERHAPS_SPOKEN if is_doubtful[first] else Kind.SPOKEN
        yield Word(line[match.start() : match.end()], said, kind, number)


def is_speakable(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LN" or category == "Sc" or character in "&%+@°§\ufffd"


def doubtful_runs(words: list[Word]) -> list[list[Word]]:
    """Each is spoken whole or not at all."""
    runs = itertools.groupby(words, lambda word: (word.kind, word.line))
    return [list(run) for (kind, _), run in runs if kind is Kind.PERHAPS_SPOKEN]
