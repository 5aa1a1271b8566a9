"""Times a joiner and its loss on a GPU, at the three shapes that Flash RNN-T's times are for."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import alignloss.torch
import models
from memory import watch_memory
from models import Size
from results import Results
from timing import best_milliseconds

DROPOUT = 0.1
# With the milliseconds and GiB of the tiled variant on an H100, from
# github.com/MahmoudAshraf97/flash-rnnt-paper.
SHAPES = {
    Size(128, 69, 50, 640, 1024, "tanh", DROPOUT, 47 / 69, 29 / 50): (6.4, 1.3),
    Size(128, 244, 96, 640, 1024, "tanh", DROPOUT, 227 / 244, 40 / 96): (45, 1.8),
    Size(128, 885, 458, 640, 1024, "tanh", DROPOUT, 851 / 885, 325 / 458): (782, 4.3),
}
MOST_LOGITS = 2**31 - 1  # torchaudio counts them in 32 bits, so the peers take sub-batches.


def join(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    hidden = F.dropout((encoded[:, :, None] + predicted[:, None]).tanh(), DROPOUT)
    return F.linear(hidden, weight, bias)


def ways(size: Size, is_sharp: bool, device: torch.device) -> dict[str, Callable[[], None]]:
    tensors, labels = models.transducer_inputs(size, is_sharp)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    inputs = encoded, predicted, weight, bias = [
        x.to(device, dtype).requires_grad_() for x in tensors
    ]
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

    def fused() -> None:
        loss = alignloss.torch.linear_rnnt_loss(
            *(encoded, predicted, weight, bias, targets, frames, counts),
            dropout=DROPOUT,
            blank=0,
            reduction="sum",
        )
        torch.autograd.grad(loss, inputs)

    losses = {"`rnnt_loss`": alignloss.torch.rnnt_loss}
    if importlib.util.find_spec("torchaudio"):
        losses["torchaudio"] = importlib.import_module("torchaudio.functional").rnnt_loss
    peers = {
        f"Compiled joiner + {name}": functools.partial(unfused, x) for name, x in losses.items()
    }
    return {models.FUSED: fused} | ({} if is_sharp else peers)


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
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--shapes", type=int, default=len(SHAPES), help="how many to run")
    options = parser.parse_args()
    results = Results("gpu-steps")
    for shape, published in list(SHAPES.items())[: options.shapes]:
        size = dataclasses.replace(shape, samples=options.samples)
        for is_sharp in (False, True):
            for name, step in ways(size, is_sharp, options.device).items():
                results.add(
                    **measure(step, options.device),
                    flash_ms_on_h100=published[0],
                    flash_gib=published[1],
                    model="sharp" if is_sharp else "untrained",
                    step=name,
                    size=str(size),
                )


if __name__ == "__main__":
    main()
