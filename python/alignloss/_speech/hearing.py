"""What the two kinds of model answer, once they have heard a recording."""

from __future__ import annotations

import abc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .search import Evidence
from .spelling import Spelling

WILDCARD_CONFIDENCE, WILDCARD_FIT = 0.5, 0.8


def fit_of(probabilities: ArrayLike) -> float:
    """From 0 to 1. The root parts what a model mishears, near 0.01, from what is not said."""
    return float(np.mean(np.power(probabilities, 0.15)))


class Piece(NamedTuple):
    """A word of the target, or a gap. Either is a wildcard if it has no spelling."""

    said: str  # Empty for a gap.
    spelling: Spelling | None
    is_joined: bool = False  # No space parts it from the word before.


GAP = Piece("", None)


class Spikes(NamedTuple):
    """When the model writes a piece, in seconds. That is not yet when it is spoken."""

    start: float
    end: float  # The same as `start` if nothing is heard there.
    confidence: float
    fit: float = WILDCARD_FIT  # See `fit_of`.
    extra_letters: float = 0  # Heard in it or just after it, and not in the text.
    tokens: tuple[tuple[str, float], ...] = ()  # Each one's name and start. A wildcard has none.
    separator: float | None = None  # When the space after it is written.

    def earlier_by(self, seconds: float) -> Spikes:
        return self._replace(
            start=self.start - seconds,
            end=self.end - seconds,
            tokens=tuple((name, start - seconds) for name, start in self.tokens),
            separator=None if self.separator is None else self.separator - seconds,
        )


class Placement(NamedTuple):
    spikes: list[Spikes]  # One for each piece.
    doubts: list[tuple[float, float]]  # The stretches where the model hears other words.
    draw: Callable[[Path], None] | None = None


class Hearing(abc.ABC):
    frame_seconds: float
    seconds: float
    letters_heard: int
    may_miss_speech = False  # Whether `evidence` may lack what `place` would find.

    @abc.abstractmethod
    def evidence(self, words: list[Piece]) -> Evidence:
        """For deciding which of these are spoken."""

    @abc.abstractmethod
    def place(self, pieces: list[Piece]) -> Placement:
        """Raises `NoRoom` if the recording is too short for them."""


class NoRoom(ValueError):
    pass
