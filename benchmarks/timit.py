"""Reads the user's own copy of TIMIT, whose licence does not let us ship it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alignloss._speech.audio import read_audio

RATE = 16_000
Samples = NDArray[np.float32]


class Sentence(NamedTuple):
    samples: Samples
    words: list[str]
    edges: NDArray[np.float64]  # (words, 2), in seconds.


def read_sentences(folder: Path) -> list[Sentence]:
    """Each .wrd file, in any subfolder, with the .wav or .flac file of its name."""
    files = {str(path).lower(): path for path in sorted(folder.rglob("*"))}
    sentences = []
    for name, path in files.items():
        if name.endswith(".wrd"):
            audio = files.get(f"{name[:-4]}.wav") or files.get(f"{name[:-4]}.flac")
            if audio is None:
                raise SystemExit(f"{path} has no .wav or .flac file beside it")
            starts, ends, words = zip(*map(str.split, path.read_text().strip().splitlines()))
            edges = np.array([starts, ends], float).T / RATE
            sentences.append(Sentence(read_audio(audio, RATE).samples, list(words), edges))
    if not sentences:
        raise SystemExit(f"{folder} has no .wrd file. Give the folder of TIMIT")
    return sentences
