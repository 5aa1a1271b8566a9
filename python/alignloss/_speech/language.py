"""From the code in --language to the names that num2words and a model's adapters go by."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

import langcodes
from num2words import CONVERTER_CLASSES, num2words


def require_language(code: str) -> None:
    if not langcodes.tag_is_valid(_first_part(code)):
        raise ValueError(f"{code!r} is not a language's code. Give one such as de or deu")


def shortest_code(code: str) -> str:
    """`de` for `deu` and `de-AT`. A code's first two letters will not do: `est` is not Spanish."""
    return str(langcodes.standardize_tag(_first_part(code), macro=True))


def is_same_language(tag: str | None, code: str) -> bool:
    """A sound track's tag may be missing, or be anything."""
    if not tag or not langcodes.tag_is_valid(_first_part(tag)):
        return False
    return shortest_code(tag) == shortest_code(code)


def spell_number(digits: str, code: str) -> str:
    """The regional form comes first, as Swiss French counts in its own way."""
    for form in (code.replace("-", "_"), shortest_code(code)):
        if form in CONVERTER_CLASSES:
            with contextlib.suppress(OverflowError, NotImplementedError):  # Some stop sooner.
                return str(num2words(int(digits), lang=form))
    return digits


def choose_adapter(code: str | None, adapters: Collection[str]) -> str:
    if code is None:
        raise ValueError("the model has weights for each language: name one with --language")
    if code in adapters:
        return code
    fitting = sorted(name for name in adapters if shortest_code(name) == shortest_code(code))
    if not fitting:
        raise ValueError(f"the model has no weights for the language {code!r}")
    if len(fitting) > 1:
        raise ValueError(f"the model has several forms of {code!r}: give {' or '.join(fitting)}")
    return fitting[0]


def _first_part(code: str) -> str:
    return re.split("[-_]", code)[0]
