"""Times whole training steps before and after the line that installs alignloss.

A step is the forward pass, the loss, the backward pass and Adam's update. Parakeet has its trained
weights and real speech, and the others are random.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import alignloss.torch
import alignloss.transformers
import librivox
from memory import watch_memory
from results import Results
from timing import best_milliseconds


@dataclasses.dataclass(frozen=True)
class Training:
    model: nn.Module
    loss: Callable[[], Tensor]
    front_end: ModuleType


def wav2vec2(samples: int, seconds: int, **sizes: Any) -> Training:
    """Fine-tuning on letters, 14 a second, with the feature encoder frozen as is usual."""
    config = transformers.Wav2Vec2Config(vocab_size=32, layerdrop=0.0, mask_time_prob=0.0, **sizes)
    model: Any = transformers.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    audio = torch.randn(samples, 16_000 * seconds)
    labels = torch.randint(1, 32, (samples, 14 * seconds))
    return Training(model, lambda: model(audio, labels=labels).loss, alignloss.transformers)


def parakeet() -> Training:
    model, batch = librivox.parakeet_and_batch()
    model.train()
    return Training(model, lambda: model(**batch).loss, alignloss.transformers)


class LineReader(nn.Module):
    """Two convolutions and a bidirectional LSTM, with a frame for each 4 of an image's columns."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            nn.Flatten(1, 2),
        )
        self.context = nn.LSTM(32 * 8, 64, bidirectional=True)
        self.output = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        frames, _ = self.context(self.features(images).permute(2, 0, 1))
        return torch.log_softmax(self.output(frames), -1)


def ocr(samples: int, frames: int, classes: int, labels: int) -> Training:
    model, criterion = LineReader(classes), nn.CTCLoss(zero_infinity=True)
    images = torch.randn(samples, 1, 32, 4 * frames)
    targets = torch.randint(1, classes, (samples, labels))
    lengths = (torch.full((samples,), frames), torch.full((samples,), labels))
    return Training(model, lambda: criterion(model(images), targets, *lengths), alignloss.torch)


SMALL_WAV2VEC2 = {
    "conv_dim": (32,) * 7,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_conv_pos_embeddings": 16,
}
TRAININGS: dict[str, Callable[[], Training]] = {
    "Parakeet TDT 0.6B v3, clips of 18 and 12 s": parakeet,
    "Wav2Vec2 base, 1 clip of 4 s": functools.partial(wav2vec2, 1, 4),
    "Wav2Vec2, 2 layers of 128, 8 clips of 10 s": functools.partial(
        wav2vec2, 8, 10, **SMALL_WAV2VEC2
    ),
    "OCR, 64 words: T=26, C=37, L=8": functools.partial(ocr, 64, 26, 37, 8),
    "OCR, 16 lines: T=200, C=97, L=60": functools.partial(ocr, 16, 200, 97, 60),
    "OCR, 16 Chinese lines: T=80, C=6625, L=25": functools.partial(ocr, 16, 80, 6625, 25),
}


def measure(training: Training, seconds: float) -> dict[str, float]:
    # At a rate of 0 the update does all its work, and every step meets the same weights.
    optimizer = torch.optim.Adam(training.model.parameters(), lr=0.0)
    switches = {"before": training.front_end.uninstall, "after": training.front_end.install}
    losses, figures, current = {}, {}, [""]

    def step(side: str) -> None:
        if current != [side]:  # A side's later steps are spared the switch.
            switches[side]()
            current[0] = side
        torch.manual_seed(0)
        loss = training.loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[side] = loss.item()

    step("after")  # Adam takes its memory.
    for side in switches:
        growth = watch_memory(torch.device("cpu"))
        step(side)
        figures[f"{side}_mib"] = growth() / 2**20
    steps = {side: functools.partial(step, side) for side in switches}
    before, after = best_milliseconds(steps, seconds).values()
    torch.testing.assert_close(losses["after"], losses["before"], rtol=1e-4, atol=0)
    training.front_end.uninstall()
    return {"before_ms": before, "after_ms": after, "times_faster": before / after} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the models whose name holds this text")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6.0, help="spent timing each side")
    options = parser.parse_args()
    names = [name for name in TRAININGS if options.only in name]
    if not names:
        parser.error(f"no model's name holds {options.only!r}")
    torch.set_num_threads(options.threads)
    results = Results("toolkits")
    for name in names:
        torch.manual_seed(0)
        results.add(**measure(TRAININGS[name](), options.seconds), model=name)


if __name__ == "__main__":
    main()
