"""Finds the cues of an SRT or WebVTT file, and where in the file each part of them lies.

Subtitle libraries write a file anew from what they understood of it, and so lose notes, styles or
positions. Knowing the places lets us replace the times and leave every other character alone.
"""

from __future__ import annotations

import re
from typing import NamedTuple

INNER_TIME = re.compile(r"<(?:\d+:)?\d\d:\d\d[.,]\d+>")  # When a cue's next word appears.
_RUBY_TEXT = r"<r[tp]\b[^<>\n]*>.*?(?:</r[tp]>|(?=</ruby>))"  # It tells how to read a word.
MARKUP = re.compile(rf"{_RUBY_TEXT}|</?[A-Za-z][^<>\n]*>|<[\d:.]+>|\{{\\[^{{}}\n]*\}}")

_EXACT_TIME = r"(?:\d+:)?\d\d?:\d\d?[.,]\d{1,3}"
_EXACT_TIMES = re.compile(rf"^[ \t]*{_EXACT_TIME}[ \t]*-->[ \t]*{_EXACT_TIME}", re.MULTILINE)
_TIME = r"-?\d+(?:[:.,] ?-?\d+){1,3}"
_ARROW = r"[ \t]*(?:[-\u2013\u2014][- ]*>|\u2192|[-\u2013\u2014]+(?=[ \t]+\d+:\d+:\d+[.,]))[ \t]*"
_TIMES = re.compile(rf"^[ \t]*(?=\S*:)({_TIME}){_ARROW}{_TIME}(?!\S)", re.MULTILINE)
# A line that was meant as a cue's times has an arrow with a time beside it, or follows a number.
_MEANT_AS_TIMES = re.compile(
    r"^[^\s]*\d:\S*[ \t]*-->.*|^\S*[ \t]*-->[ \t]*\S*:\d.*|(?<=\n\n)\d+[ \t]*\n\S*:\S*[ \t]*-->.*",
    re.MULTILINE,
)


class Cue(NamedTuple):
    start: float  # In seconds.
    times: slice  # Its places in the file's text.
    text: slice


def format_of(text: str, ending: str) -> str:
    """Subtitles are also known under another ending, if they have one faultless cue."""
    if ending.lower() not in (".srt", ".vtt") and not _EXACT_TIMES.search(text):
        return "txt"
    return "vtt" if text.lstrip().startswith("WEBVTT") else "srt"


def find_cues(text: str, form: str, source: str) -> list[Cue]:
    example = "00:00:01,000 --> 00:00:02,000"
    for match in _MEANT_AS_TIMES.finditer(text):
        if not _TIMES.match(line := match[0].rpartition("\n")[2]):
            number = text.count("\n", 0, match.end()) + 1
            raise ValueError(f"line {number} of {source}, {line!r}, must be times like {example}")
    if not (found := list(_TIMES.finditer(text))):
        raise ValueError(f"{source} has no cue with times like {example}")
    ends = [*(match.start() for match in found[1:]), len(text)]
    return [
        Cue(_seconds(match[1]), slice(*match.span()), _text_of_cue(text, match.end(), end, form))
        for match, end in zip(found, ends)
    ]


def _text_of_cue(text: str, start: int, end: int, form: str) -> slice:
    """In WebVTT it ends at an empty line. In SRT it runs on to the next cue's number."""
    start += len(text[start:end].partition("\n")[0])
    if form == "vtt":
        # A line of spaces ends no cue, unless the next cue's name or a note follows it.
        ending = r"\n\n|\n[ \t]+\n(?=NOTE\b)" + r"|(?<=\S)\n[ \t]+\n(?=.+\n\Z)" * (end < len(text))
    else:
        ending = r"\n[ \t]*\d+[ \t]*\n\s*\Z" if end < len(text) else r"\n\s*\n\d+\s*\Z"
    found = re.compile(ending).search(text, start, end)
    return slice(start, found.start() if found else end)


def _seconds(time: str) -> float:
    """It only orders the cues. As in pysrt, a fourth field counts milliseconds."""
    fields = [abs(int(x)) for x in re.split("[:.,]", time)]
    has_fraction = len(fields) == 4 or not re.fullmatch(r"[^.,]*", time)
    fraction = fields.pop() / 1000 if has_fraction else 0
    seconds: float = sum(x * 60**i for i, x in enumerate(reversed(fields))) + fraction
    return -seconds if time.startswith("-") else seconds


def clock(milliseconds: int, point: str = ".") -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"
