"""The joiners' inputs in models that were really trained, whose sharpness is not of our making."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import alignloss.torch
import librivox
import models
from models import Model

ROOT = Path(__file__).parents[1]
_DROPOUT = 0.2


def digits(device: torch.device) -> tuple[str, Model]:
    sys.path.append(str(ROOT / "examples"))
    example = importlib.import_module("transduce_digits")
    held_out, batches = example.digit_strings.load(example.BATCH)
    torch.manual_seed(0)
    model = example.Transducer()
    example.train(model, batches, example.STEPS)
    encoded, predicted, (targets, *lengths) = model.sides(held_out)
    layer = (x.roll(1, 0) for x in (model.output.weight, model.output.bias))  # The blank first.
    inputs = tuple(x.detach().to(device).requires_grad_() for x in (encoded, predicted, *layer))
    labels = [x.int().to(device) for x in (targets + 1, *lengths)]
    return "the example's held-out strings", models.joined(inputs, labels, "tanh", 0)


def parakeet(device: torch.device) -> tuple[str, Model]:
    """Its joiner, with the dropout that NeMo trains it with."""
    model, *sides, labels = librivox.parakeet_sides()
    tensors = (*sides, model.joint.head.weight, model.joint.head.bias)
    inputs = encoded, predicted, weight, bias = tuple(
        x.detach().to(device).requires_grad_() for x in tensors
    )
    options: dict[str, Any] = {"durations": model.config.durations}

    def unfused() -> torch.Tensor:
        hidden = F.dropout((encoded[:, :, None] + predicted[:, None]).relu(), _DROPOUT)
        return alignloss.torch.tdt_loss(F.linear(hidden, weight, bias), *labels, **options)

    losses = {
        "Joiner + `tdt_loss`": unfused,
        **models.fused(inputs, labels, activation="relu", dropout=_DROPOUT, **options),
    }
    (samples, longest, width), positions = encoded.shape, predicted.shape[1]
    size = models.Size(samples, longest, positions - 1, width, len(weight), "relu", _DROPOUT)
    logit_bytes = 4 * samples * longest * positions * len(weight)
    return str(size), Model(inputs, losses, None, logit_bytes, int(labels[1] @ (labels[2] + 1)))
