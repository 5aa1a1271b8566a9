"""From a file's bytes to plain text."""

from __future__ import annotations

import re
from pathlib import Path

_DOCUMENTS = ".ass .ctm .doc .docx .htm .html .json .odt .pages .pdf .rtf .sbv .ssa .textgrid .xml"
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")


def read_text(path: Path, encoding: str | None = None) -> str:
    data = path.read_bytes()
    if path.suffix.lower() in _DOCUMENTS.split():
        raise ValueError(f"{path} is not plain text: save it as a .txt file in UTF-8")
    encoding = encoding or _encoding_of(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Give one such as cp1251") from None
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not plain text in {encoding}: save it in UTF-8, or give its --encoding"
        ) from None
    if "\0" in text.rstrip("\0"):
        raise ValueError(f"{path} is not plain text: save it as a .txt file in UTF-8")
    return cleaned(text)


def cleaned(text: str) -> str:
    """With no terminal codes or control characters, and with plain line ends."""
    text = "\n".join(_TERMINAL_CODES.sub("", re.sub("\r+\n", "\n", text)).splitlines())
    return re.sub(r"[\0-\x08\x0e-\x1f\x7f-\x9f\ufeff]", "", text)


def _encoding_of(data: bytes) -> str:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True)
    return found["encoding"] or "utf-8"  # It takes text with terminal codes for binary.
