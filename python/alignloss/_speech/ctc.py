"""Where a CTC model's scores put each word. It needs only NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import Alignment, ctc_align
from .hearing import WILDCARD_CONFIDENCE, Hearing, NoRoom, Piece, Placement, Spikes, fit_of
from .search import ANYTHING, BLANK, FIRST_LABEL, WILDCARD, Evidence, Scores, wild_columns
from .spelling import Speller

_LEAST_LOG_PROB = -1e4  # In place of -inf, with which one misheard letter would leave no path.
_PAUSE_SECONDS = 0.3  # With no letter for so long, a wildcard is probably over.


class CtcHearing(Hearing):
    def __init__(
        self,
        blocks: Iterable[Scores],
        speller: Speller,
        labels: set[int],
        frame_seconds: float,
        seconds: float | None,
    ) -> None:
        """Of each block of log-probabilities it keeps only what these labels need.

        An hour of all classes could take gigabytes.
        """
        space = speller.separator
        self._speller = speller
        self._classes = sorted(labels if space is None else {*labels, space})
        self._column = {label: i for i, label in enumerate(self._classes, FIRST_LABEL)}
        self._space = [] if space is None else [self._column[space]]
        lengths = np.array([speller.count_letters(x) for x in range(speller.classes)])
        parts = [
            (
                block[:, speller.blank].copy(),
                block.max(1, where=lengths == 0, initial=-np.inf),
                block.max(1, where=lengths > 0, initial=-np.inf),
                block[:, self._classes],
                block.argmax(1),
            )
            for block in blocks
        ]
        blank, other, letter, own, path = map(np.concatenate, zip(*parts))
        wild = wild_columns(blank, other, letter, round(_PAUSE_SECONDS / frame_seconds))
        self._scores, self._best = np.hstack([wild, own]), np.maximum(letter, other)
        np.maximum(self._scores, _LEAST_LOG_PROB, out=self._scores)
        self._is_heard = lengths[path] > 0
        self._new_letters = lengths[path] * (np.diff(path, prepend=-1) != 0)
        self.letters_heard = int(self._new_letters.sum())
        self.frame_seconds, self.seconds = frame_seconds, seconds or len(path) * frame_seconds

    def evidence(self, words: list[Piece]) -> Evidence:
        labels = [
            self._labels(word) + self._space * (following is None or not following.is_joined)
            for word, following in itertools.zip_longest(words, words[1:])
        ]
        scores = self._scores - self._best[:, None]
        # A model may write no space after its last word, or within what it takes for one.
        scores[:, self._space] = np.maximum(scores[:, self._space], scores[:, [BLANK]])
        spelled = (word.spelling.labels if word.spelling else [] for word in words)
        letters = [sum(map(self._speller.count_letters, x)) for x in spelled]
        heard = np.exp(self._best[self._is_heard])
        return Evidence(scores, labels, letters, float(heard.mean()) if len(heard) else 1)

    def place(self, pieces: list[Piece]) -> Placement:
        target: list[int] = []
        places, spaces = [], {}  # In the target, of each piece's letters and of the space after it.
        for i, (piece, following) in enumerate(itertools.zip_longest(pieces, pieces[1:])):
            labels = self._labels(piece)
            own = piece.spelling.letters if piece.spelling else range(len(labels))
            places.append([len(target) + x for x in own])
            target += labels
            if piece.said and following and not following.is_joined and self._space:
                spaces[i] = len(target)
                target += self._space

        found = ctc_align(self._scores[:, None], [target], from_logits=False)
        if not (spans := found.spans(0)):
            raise NoRoom(f"{len(target)} letters cannot be spoken in {self.seconds:.1f} s of audio")
        step = self.frame_seconds
        is_missed = (found.path[0] == BLANK) & self._is_heard
        missed = np.append(0, (self._new_letters * is_missed).cumsum())
        ends = [*(spans[letters[0]].start for letters in places[1:]), len(is_missed)]
        names, spikes = [*"*" * FIRST_LABEL, *map(self._speller.name, self._classes)], []
        for i, (piece, letters, end) in enumerate(zip(pieces, places, ends)):
            first, last = spans[letters[0]], spans[letters[-1]]
            if not piece.spelling:
                spikes.append(self._wild(first.start, last.end))
                continue
            probabilities = [spans[x].confidence for x in letters]
            sure = float(np.mean(probabilities)), fit_of(probabilities)
            extra = int(missed[end] - missed[first.start])
            space = spans[spaces[i]] if i in spaces else None
            spaced = space.start * step if space and space.confidence > 0.5 else None
            tokens = tuple((names[spans[x].label], spans[x].start * step) for x in letters)
            spikes.append(Spikes(first.start * step, last.end * step, *sure, extra, tokens, spaced))
        doubts = _doubts(found, len(target), step)

        def draw(path: Path) -> None:
            from . import picture

            first_word = next((x for x, piece in zip(spikes, pieces) if piece.said), spikes[0])
            focus = doubts[0][0] if doubts else first_word.start
            picture.draw(path, self._scores, found, names, step, focus)

        return Placement(spikes, doubts, draw)

    def _labels(self, piece: Piece) -> list[int]:
        if piece.spelling:
            return [self._column[x] for x in piece.spelling.labels]
        return WILDCARD if piece.said else [ANYTHING]

    def _wild(self, start: int, end: int) -> Spikes:
        """It takes the blanks beside it too, so it is cut down to what is heard in it."""
        letters = int(self._new_letters[start:end].sum())
        heard: NDArray[np.intp] = start + np.flatnonzero(self._is_heard[start:end])
        start, end = (int(heard[0]), int(heard[-1]) + 1) if len(heard) else (start, start + 1)
        step = self.frame_seconds
        return Spikes(start * step, end * step, WILDCARD_CONFIDENCE, extra_letters=letters)


def _doubts(alignment: Alignment, labels: int, step: float) -> list[tuple[float, float]]:
    """Runs of frames where the model hears something else, longer than one misheard word gives."""
    is_typed = (alignment.path[0] == BLANK) | (alignment.path[0] >= FIRST_LABEL)
    frames = np.flatnonzero(is_typed & (alignment.frame_log_probs[0] < np.log(0.05)))
    runs = np.split(frames, np.flatnonzero(np.diff(frames) * step > 1) + 1)
    fewest = min(8, labels // 4 + 1)
    return [(run[0] * step, (run[-1] + 1) * step) for run in runs if len(run) >= fewest]
