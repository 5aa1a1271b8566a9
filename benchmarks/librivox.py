"""The recordings in tests/fixtures/librivox, joined into samples for Parakeet."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parents[1] / "tests/fixtures/librivox"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
SAMPLES = (("0870", "0890", "0920"), ("0880", "0920", "0930"))  # 18 s and 12 s.


def parakeet_and_batch() -> tuple[Any, Any]:
    """Downloads 2.4 GB. Unlike the model's own, the transcripts have no capitals or punctuation."""
    transformers, soundfile = map(importlib.import_module, ("transformers", "soundfile"))
    texts = dict(line.split("\t") for line in (FOLDER / "transcripts.tsv").read_text().splitlines())
    audio = [
        np.concatenate(
            [soundfile.read(FOLDER / f"{name}.flac", dtype="float32")[0] for name in names]
        )
        for names in SAMPLES
    ]
    text = [" ".join(texts[name] for name in names) for names in SAMPLES]
    batch = transformers.AutoProcessor.from_pretrained(PARAKEET)(
        audio, text=text, sampling_rate=16_000
    )
    return transformers.ParakeetForTDT.from_pretrained(PARAKEET), batch
