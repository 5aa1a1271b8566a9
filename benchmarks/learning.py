"""When in training the fused step's gain arrives, for a small transducer of 1,000 tokens.

Its speech is synthetic: each token is a fixed random sound, held for 2 to 5 frames under noise.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import alignloss.torch
import models
import steps
from results import Results

TOKENS, FEATURES, UNITS, SAMPLES, LABELS = 1000, 48, 256, 8, 30


class Transducer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(FEATURES, UNITS, 5, padding=2), nn.ReLU(), nn.Conv1d(UNITS, UNITS, 1)
        )
        self.predictor = nn.Embedding(TOKENS + 1, UNITS)
        self.output = nn.Linear(UNITS, TOKENS + 1)
        nn.init.normal_(self.predictor.weight, std=0.1)

    def inputs(self, features: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        predicted = self.predictor(nn.functional.pad(targets, (1, 0)))
        return self.encoder(features.mT).mT, predicted, self.output.weight, self.output.bias


def new_batch(sounds: Tensor) -> tuple[Tensor, list[Tensor]]:
    targets, held = torch.randint(1, TOKENS + 1, (SAMPLES, LABELS)), torch.randint(2, 6, (LABELS,))
    features = sounds[targets].repeat_interleave(held, 1)
    lengths = [torch.full((SAMPLES,), size) for size in (features.shape[1], LABELS)]
    return features + torch.randn_like(features) / 2, [x.int() for x in (targets, *lengths)]


def measure(model: Transducer, features: Tensor, labels: list[Tensor]) -> dict[str, float]:
    inputs = tuple(x.detach().requires_grad_() for x in model.inputs(features, labels[0]))
    joined = models.joined(inputs, labels, "tanh", 0)
    for name in joined.losses.keys() - {joined.exact, models.FUSED}:
        del joined.losses[name]
    plain, ours, product = steps.times(joined, 3).values()
    forward, backward = steps.shares_skipped(joined, joined.losses[models.FUSED])
    return {
        "loss": joined.losses[models.FUSED]().item() / (SAMPLES * LABELS),
        "skipped_forward": forward,
        "skipped_backward": backward,
        "products": ours / product,
        "times_faster": plain / ours,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--after", type=int, nargs="+", default=[0, 50, 150, 300, 600])
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    sounds, model = torch.randn(TOKENS + 1, FEATURES), Transducer()
    optimizer, held_out = torch.optim.Adam(model.parameters(), 5e-3), new_batch(sounds)
    results = Results("learning")
    for done in range(max(options.after) + 1):
        if done in options.after:
            results.add(steps=done, **measure(model, *held_out))
        features, (targets, frames, counts) = new_batch(sounds)
        encoded, predicted, weight, bias = model.inputs(features, targets)
        optimizer.zero_grad()
        alignloss.torch.linear_rnnt_loss(
            encoded, predicted, weight, bias, targets, frames, counts, blank=0
        ).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
