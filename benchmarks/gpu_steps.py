"""Times a joiner and its loss on a GPU, at Flash RNN-T's shapes and as toolkits call them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import alignloss.torch
import models
from memory import watch_memory
from models import Size
from results import Results
from timing import best_milliseconds


class Shape(NamedTuple):
    size: Size
    dtype: torch.dtype = torch.float16
    durations: tuple[int, ...] | None = None
    targets: tuple[float | None, float | None] = (None, None)  # Ours in ms, untrained and sharp.
    # The ms and GiB of Flash's tiled variant, from github.com/MahmoudAshraf97/flash-rnnt-paper.
    flash: tuple[float | None, float | None] = (None, None)


MIDDLE = Size(128, 244, 96, 640, 1024, "tanh", 0.1, 227 / 244, 40 / 96)
# The times are for an H100.
SHAPES = {
    "middle": Shape(MIDDLE, targets=(25, 8), flash=(45, 1.8)),
    "odd": Shape(dataclasses.replace(MIDDLE, classes=1025), torch.bfloat16),
    "parakeet": Shape(
        Size(16, 200, 60, 640, 8198, "relu", 0.2, 1), torch.bfloat16, (0, 1, 2, 3, 4), (None, 6)
    ),
    "small": Shape(Size(128, 69, 50, 640, 1024, "tanh", 0.1, 47 / 69, 29 / 50), flash=(6.4, 1.3)),
    "large": Shape(
        Size(128, 885, 458, 640, 1024, "tanh", 0.1, 851 / 885, 325 / 458), flash=(782, 4.3)
    ),
}
MOST_LOGITS = 2**31 - 1  # torchaudio counts them in 32 bits, so the peers take sub-batches.
Ways = dict[str, Callable[[], None]]


def join(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    hidden = F.dropout((encoded[:, :, None] + predicted[:, None]).tanh(), MIDDLE.dropout)
    return F.linear(hidden, weight, bias)


def inputs_on(
    shape: Shape, is_sharp: bool, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    tensors, labels = models.transducer_inputs(shape.size, is_sharp)
    if shape.durations:
        weight, bias = tensors[2:]
        labels[0].clamp_(max=len(weight) - len(shape.durations) - 1)
        if is_sharp:  # Each step takes one frame, which keeps the labels on time.
            weight[0, :2] *= 3  # Parakeet is surer of its frames than our sharp RNN-T.
            bias[0] -= 12
            weight[-len(shape.durations) :] = 0
            bias[-len(shape.durations) :] = 18 * (torch.tensor(shape.durations) == 1)
    dtype = shape.dtype if device.type == "cuda" else torch.float32
    return [x.to(device, dtype).requires_grad_() for x in tensors], labels


def ours(shape: Shape, is_sharp: bool, device: torch.device) -> Ways:
    inputs, on_host = inputs_on(shape, is_sharp, device)
    labels = [x.to(device) for x in on_host]
    options = {"activation": shape.size.activation, "dropout": shape.size.dropout}
    losses = models.fused(inputs, labels, blank=0, durations=shape.durations, **options)

    def step(loss: models.Loss) -> None:
        torch.autograd.grad(loss(), inputs)

    return {name: functools.partial(step, loss) for name, loss in losses.items()}


def peers(shape: Shape, is_sharp: bool, device: torch.device) -> Ways:
    if is_sharp or shape.flash[0] is None:
        return {}
    inputs, labels = inputs_on(shape, is_sharp, device)
    size, (encoded, predicted, weight, bias) = shape.size, inputs
    targets, frames, counts = (x.to(device) for x in labels)
    compiled = torch.compile(join, dynamic=True, disable=device.type != "cuda")
    most_samples = max(MOST_LOGITS // (size.frames * (size.labels + 1) * size.classes), 1)

    def unfused(loss: Callable[..., Tensor]) -> None:
        for start in range(0, size.samples, most_samples):
            part = slice(start, start + most_samples)
            t, u = (int(x[start]) for x in labels[1:])  # The longest come first.
            logits = compiled(encoded[part, :t], predicted[part, : u + 1], weight, bias)
            own = (targets[part, :u].contiguous(), frames[part], counts[part])
            torch.autograd.grad(loss(logits, *own, blank=0, reduction="sum"), inputs)

    losses = {"`rnnt_loss`": alignloss.torch.rnnt_loss}
    if importlib.util.find_spec("torchaudio"):
        losses["torchaudio"] = importlib.import_module("torchaudio.functional").rnnt_loss
    return {
        f"Compiled joiner + {name}": functools.partial(unfused, x) for name, x in losses.items()
    }


def measure(step: Callable[[], None], device: torch.device) -> dict[str, float]:
    def finish() -> None:
        step()
        getattr(torch, device.type).synchronize()

    ms = best_milliseconds({"": finish}, 0, rounds=2)[""]  # The first run may compile.
    growth = watch_memory(device)
    ms = min(ms, best_milliseconds({"": finish}, 0, rounds=1)[""])
    return {"ms": ms, "gib": growth() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--samples", type=int, help="in place of each shape's own")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    results = Results("gpu-steps")
    # Ours come first, as the peers take long to compile.
    for ways, key, is_sharp in itertools.product((ours, peers), options.shapes, (False, True)):
        shape = SHAPES[key]
        size = dataclasses.replace(shape.size, samples=options.samples or shape.size.samples)
        for name, step in ways(shape._replace(size=size), is_sharp, options.device).items():
            results.add(
                **measure(step, options.device),
                target_ms_on_h100=shape.targets[is_sharp] if ways is ours else None,
                flash_ms_on_h100=shape.flash[0],
                flash_gib=shape.flash[1],
                model="sharp" if is_sharp else "untrained",
                step=name,
                size=f"{size}, {shape.dtype}",
            )


if __name__ == "__main__":
    main()
