"""Word times from a CTC model, for a recording of any length."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from .. import Alignment, ctc_align
from .audio import Samples
from .model import WILDCARD_CONFIDENCE, Model, Piece, Place, Placement, Time

# Attention costs the square of the length, so the model hears a window at a time.
_WINDOW_SECONDS, _MARGIN_SECONDS = 20, 2


class CtcModel(Model):
    def __init__(self, name: str, config: Any, language: str | None) -> None:
        features = transformers.AutoFeatureExtractor.from_pretrained(name)
        super().__init__(name, config, language, features)

    def frames_of(self, samples: Samples) -> Tensor:
        logits: Tensor = self.network(**self.inputs(samples)).logits[0]
        return logits

    def hear(self, samples: Samples, labels: set[int]) -> Place:
        classes = [
            self.blank,
            *sorted(x for x in {*labels, self.speller.separator} if x is not None),
        ]
        return functools.partial(self._place, self.log_probs(samples, classes), classes)

    def log_probs(self, samples: Samples, classes: list[int]) -> NDArray[np.float32]:
        """(T, these classes). An hour of all classes could take gigabytes."""
        step = self.frame_samples
        window, margin = (round(x * self.rate / step) for x in (_WINDOW_SECONDS, _MARGIN_SECONDS))
        frames, parts = len(samples) // step, []
        starts = range(0, frames, window)
        for start in tqdm(starts, "Listening", leave=False, unit="window", delay=3):
            first = max(start - margin, 0)
            logits = self.frames_of(samples[first * step : (start + window + margin) * step])
            parts.append(logits[start - first :][:window].log_softmax(1)[:, classes].cpu().numpy())
        return np.concatenate(parts)[:frames]

    def _place(
        self, log_probs: NDArray[np.float32], classes: list[int], pieces: list[Piece]
    ) -> Placement:
        column, wildcard = {label: i for i, label in enumerate(classes)}, len(classes)
        target: list[int] = []
        places = []  # Of each piece's letters in the target.
        for before, piece in itertools.pairwise([Piece("", None), *pieces]):
            if before.said and piece.said and self.speller.separator is not None:
                target.append(column[self.speller.separator])
            spelling = piece.spelling
            places.append([len(target) + i for i in (spelling.letters if spelling else [0])])
            target += [column[x] for x in spelling.labels] if spelling else [wildcard]

        # The model ends its last word with a separator too, which a wildcard would have to cover.
        if pieces[-1].said and not pieces[-1].spelling and self.speller.separator is not None:
            target.append(column[self.speller.separator])

        step = self.frame_samples / self.rate
        alignment = ctc_align(log_probs[:, None], [target], from_logits=False, wildcard=wildcard)
        if not (spans := alignment.spans(0)):
            raise ValueError(
                f"{len(target)} letters cannot be spoken in {len(log_probs) * step:.1f} s of audio"
            )
        times = [
            Time(
                spans[letters[0]].start * step,
                spans[letters[-1]].end * step,
                float(np.mean([spans[i].confidence for i in letters]))
                if piece.spelling
                else WILDCARD_CONFIDENCE,
            )
            for piece, letters in zip(pieces, places)
        ]
        doubts = _doubts(alignment, len(target), step)

        def draw(path: Path) -> None:
            from . import picture

            first_word = next(time for time, piece in zip(times, pieces) if piece.said)
            focus = doubts[0][0] if doubts else first_word.start
            picture.draw(
                path, log_probs, alignment, [*map(self.speller.name, classes)], step, focus
            )

        heard = np.count_nonzero(log_probs[:, 0] < np.log(0.5))
        return Placement(times, doubts, heard / len(target), draw)


def _doubts(alignment: Alignment, labels: int, step: float) -> list[tuple[float, float]]:
    """Runs of frames where the model hears something else, longer than one misheard word gives."""
    frames = np.flatnonzero(alignment.frame_log_probs[0] < np.log(0.05))
    runs = np.split(frames, np.flatnonzero(np.diff(frames) * step > 1) + 1)
    fewest = min(8, labels // 4 + 1)
    return [(run[0] * step, (run[-1] + 1) * step) for run in runs if len(run) >= fewest]
