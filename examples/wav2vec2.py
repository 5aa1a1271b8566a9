"""What the two speech examples share: the model, and audio and text in the form that it takes."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from scipy.signal import resample_poly
from tqdm import tqdm
from transformers import AutoTokenizer, Wav2Vec2ForCTC

import spoken

MODEL = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16_000
SAMPLES_PER_FRAME = 320
SHORTEST_INPUT = 400
FRAME_SECONDS = SAMPLES_PER_FRAME / SAMPLE_RATE
GAP_MARK = "*"


@dataclasses.dataclass(frozen=True)
class Word:
    text: str  # As typed, with the space after it. Empty for a gap.
    labels: list[int]
    line: int


def load_vocabulary() -> dict[str, int]:
    return dict(AutoTokenizer.from_pretrained(MODEL).get_vocab())


def load_model() -> Any:
    # The checkpoint has no embedding for masked frames, so masking is off.
    return Wav2Vec2ForCTC.from_pretrained(MODEL, mask_time_prob=0.0, ctc_loss_reduction="sum")


def read_audio(path: Path) -> NDArray[np.float32]:
    """With zero mean and unit variance."""
    audio = read_samples(path)
    return np.asarray((audio - audio.mean()) / (audio.std() + 1e-7), np.float32)


def read_samples(path: Path) -> NDArray[np.float32]:
    """Mono, at the model's rate."""
    with path.open("rb") as file:
        try:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} is not audio: {error.error_string}") from None
    if len(channels) * SAMPLE_RATE < SHORTEST_INPUT * rate:
        raise ValueError(f"{path} is shorter than the model's first frame, 25 ms")
    return np.asarray(resample_poly(channels.mean(axis=1), SAMPLE_RATE, rate), np.float32)


def read_transcript(
    path: Path, vocabulary: dict[str, int], wildcard: int | None = None
) -> list[Word]:
    return spell(spoken.read_text(path), vocabulary, wildcard)


def spell(text: str, vocabulary: dict[str, int], wildcard: int | None = None) -> list[Word]:
    """Names any word that the model cannot spell. With `wildcard`, a gap mark is a word of it."""
    words: list[Word] = []
    unknown: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        silent = ""  # Punctuation that stands alone joins the next word, or else the line's last.
        for typed in spoken.typed_words(line):
            spelling = "|".join(spoken.said(typed))
            if wildcard and not spelling and GAP_MARK in typed:
                words.append(Word("", [wildcard], number))
            elif not spelling:
                silent += typed
            elif set(spelling) <= set(vocabulary):
                words.append(Word(silent + typed, [vocabulary[c] for c in spelling], number))
                silent = ""
            else:
                unknown.setdefault(typed.strip(), number)
        if words and words[-1].line == number and words[-1].text:
            words[-1] = dataclasses.replace(words[-1], text=words[-1].text + silent)
    if unknown:
        names = ", ".join(f"{word!r} (line {line})" for word, line in list(unknown.items())[:20])
        raise ValueError(
            f"the model cannot spell {names}: write each in the letters A to Z, as spoken"
        )
    if not any(word.text for word in words):
        raise ValueError("the transcript has no words")
    return words


def target_of(words: list[Word], vocabulary: dict[str, int]) -> list[int]:
    """The words' labels, with a separator between each two. A gap needs none."""
    target = list(words[0].labels)
    for before, word in itertools.pairwise(words):
        target += [vocabulary["|"]] * bool(before.text and word.text) + word.labels
    return target


@torch.inference_mode()
def logits_of(
    model: Any, audio: NDArray[np.float32], window: int = 1000, margin: int = 100
) -> NDArray[np.float32]:
    """(T, C). Attention costs the square of the length, so it hears `window` frames at a time."""
    frames = (len(audio) - SHORTEST_INPUT) // SAMPLES_PER_FRAME + 1
    parts = []
    for start in tqdm(range(0, frames, window), "Listening", unit="window"):
        first = max(start - margin, 0)
        end = (start + window + margin) * SAMPLES_PER_FRAME + SHORTEST_INPUT
        heard = torch.from_numpy(audio[first * SAMPLES_PER_FRAME : end])
        parts.append(model(heard[None]).logits[0, start - first :][:window].numpy())
    return np.concatenate(parts)
