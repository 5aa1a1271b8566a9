"""From the code in --language to the names that num2words and a model's adapters go by."""

from __future__ import annotations

import re
from collections.abc import Collection

import langcodes
from num2words import CONVERTER_CLASSES


def require_language(code: str) -> None:
    if not langcodes.tag_is_valid(_first_part(code)):
        raise ValueError(f"{code!r} is not a language's code. Give one such as de or deu")


def shortest_code(code: str) -> str:
    """`de` for `deu` and `de-AT`. A code's first two letters will not do: `est` is not Spanish."""
    return str(langcodes.standardize_tag(_first_part(code), macro=True))


def language_of_numbers(code: str) -> str | None:
    """The regional form comes first, as Swiss French counts in its own way."""
    forms = (code.replace("-", "_"), shortest_code(code))
    return next((form for form in forms if form in CONVERTER_CLASSES), None)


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
