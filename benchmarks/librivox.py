"""The recordings in tests/fixtures/librivox, joined into samples for Parakeet."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FOLDER = Path(__file__).parents[1] / "tests/fixtures/librivox"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
SAMPLES = (("0870", "0890", "0920"), ("0880", "0920", "0930"))  # 18 s and 12 s.


def parakeet_and_batch(samples: Sequence[Sequence[str]] = SAMPLES) -> tuple[Any, Any]:
    """Downloads 2.4 GB. Unlike the model's own, the transcripts have no capitals or punctuation."""
    transformers, soundfile = map(importlib.import_module, ("transformers", "soundfile"))
    texts = dict(line.split("\t") for line in (FOLDER / "transcripts.tsv").read_text().splitlines())
    audio = [
        np.concatenate(
            [soundfile.read(FOLDER / f"{name}.flac", dtype="float32")[0] for name in names]
        )
        for names in samples
    ]
    text = [" ".join(texts[name] for name in names) for names in samples]
    batch = transformers.AutoProcessor.from_pretrained(PARAKEET)(
        audio, text=text, sampling_rate=16_000
    )
    return transformers.ParakeetForTDT.from_pretrained(PARAKEET), batch


@torch.no_grad()
def parakeet_sides(
    samples: Sequence[Sequence[str]] = SAMPLES,
) -> tuple[Any, Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """The model, its joiner's two inputs, and the targets with both lengths."""
    model, batch = parakeet_and_batch(samples)
    heard = model.get_audio_features(batch.input_features, batch.attention_mask)
    counts = (batch.labels != model.config.pad_token_id).sum(-1)
    labels = (batch.labels, heard.attention_mask.sum(-1), counts)
    return model, heard.pooler_output, model.decoder(batch.decoder_input_ids), labels
