"""What skipping by precision costs: a gradient's error, and a small model's training."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import alignloss.torch
import librivox
import models
import steps
from results import Results

TOKENS, FEATURES, UNITS, SAMPLES, LABELS = 130, 16, 32, 8, 8


def unfused(*arguments: Tensor, activation: str, **options: Any) -> Tensor:
    encoded, predicted, weight, bias, *labels = arguments
    hidden = getattr(F, activation)(encoded[:, :, None] + predicted[:, None])
    loss: Any = alignloss.torch.tdt_loss if "durations" in options else alignloss.torch.rnnt_loss
    # A half product sums in float32 and rounds once. Many CPUs take minutes for a real one.
    wide = torch.promote_types(hidden.dtype, torch.float32)
    logits = F.linear(hidden.to(wide), weight.to(wide), bias.to(wide)).to(hidden.dtype)
    return loss(logits, *labels, **options)  # type: ignore[no-any-return]


def errors() -> None:
    """Parakeet's joiner on one recording. The inputs are rounded first, for all three alike."""
    model, *sides, labels = librivox.parakeet_sides([("0870",)])
    options = {"activation": "relu", "durations": model.config.durations}
    results = Results("precision")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        inputs = tuple(
            x.detach().to(dtype).requires_grad_() for x in (*sides, *model.joint.head.parameters())
        )
        wide = [x.double() for x in inputs]
        exact = torch.autograd.grad(unfused(*wide, *labels, **options), wide)
        step = models.Model(inputs, {}, None, 0, int(labels[1] @ (labels[2] + 1)))
        ours = models.fused(inputs, labels, **options)[models.FUSED]
        plain = functools.partial(unfused, *inputs, *labels, **options)
        error, unfused_error = (
            max(float((x - y).norm() / y.norm()) for x, y in zip(steps.step(step, loss), exact))
            for loss in (ours, plain)
        )
        used = 1 - steps.shares_skipped(step, ours)[1]
        results.add(dtype=str(dtype)[6:], used=used, error=error, unfused_error=unfused_error)


def train(loss_of: Any, dtype: torch.dtype, checkpoints: list[int]) -> list[float]:
    """Each token is a fixed random sound, held for three frames under noise."""
    torch.manual_seed(0)
    sounds = torch.randn(TOKENS + 1, FEATURES)
    encoder, output = (
        torch.nn.Conv1d(FEATURES, UNITS, 3, padding=1),
        torch.nn.Linear(UNITS, TOKENS + 1),
    )
    predictor = torch.nn.Embedding(TOKENS + 1, UNITS)
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([encoder, predictor, output]).parameters(), 0.01
    )

    def loss_on_new_batch(samples: int, loss_of: Any, dtype: torch.dtype) -> Tensor:
        targets = torch.randint(1, TOKENS + 1, (samples, LABELS))
        features = sounds[targets].repeat_interleave(3, 1)
        encoded = encoder((features + torch.randn_like(features) / 4).mT).mT
        inputs = (encoded, predictor(F.pad(targets, (1, 0))), output.weight, output.bias)
        lengths = ([3 * LABELS] * samples, [LABELS] * samples)
        with torch.autocast("cpu", dtype, dtype != torch.float32):
            return loss_of(*inputs, targets, *lengths, activation="tanh", blank=0) / LABELS  # type: ignore[no-any-return]

    held_out = []
    for done in range(1, max(checkpoints) + 1):
        optimizer.zero_grad()
        loss_on_new_batch(SAMPLES, loss_of, dtype).backward()
        optimizer.step()
        if done in checkpoints:
            with torch.no_grad():
                held_out.append(float(loss_on_new_batch(256, unfused, torch.float32)))
    return held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--after", type=int, nargs="+", default=[100, 300, 1000])
    checkpoints = parser.parse_args().after
    errors()
    results = Results("precision-training")
    ways = {
        "Unfused, float32": (unfused, torch.float32),
        "Unfused, bfloat16": (unfused, torch.bfloat16),
        "`linear_rnnt_loss`, bfloat16": (alignloss.torch.linear_rnnt_loss, torch.bfloat16),
        "`linear_rnnt_loss`, float16": (alignloss.torch.linear_rnnt_loss, torch.float16),
    }
    for name, way in ways.items():
        for done, loss in zip(checkpoints, train(*way, checkpoints)):
            results.add(step=name, steps=f"{done:,} steps", loss=loss)


if __name__ == "__main__":
    main()
