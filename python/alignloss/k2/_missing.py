"""What a program is told when it reaches for a part of k2 that the stand-in lacks."""

from __future__ import annotations

from typing import Any, NoReturn


class MissingPart(AttributeError, NotImplementedError):
    """An `AttributeError`, so that `hasattr` answers, as tools that scan modules expect."""


def refuse(part: str) -> NoReturn:
    raise MissingPart(
        f"{part} is not in alignloss's stand-in for k2, which has only what training with the "
        "pruned RNN-T loss needs. For the rest, install k2 and start the program without the "
        "stand-in."
    )


class NameOnly(type):
    """A class that annotations and `isinstance` may name, and that nothing else may use."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse(f"k2.{cls.__name__}")

    def __getattr__(cls, name: str) -> NoReturn:
        refuse(f"k2.{cls.__name__}.{name}")
