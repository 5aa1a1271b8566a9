"""Holds a GPU's joiner kernels to the CPU's answer before their first use."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .inputs import Inputs


def checked_batch(inputs: Inputs) -> Batch:
    if inputs.weight.is_cuda:
        check_joiner_kernels(inputs.weight.device, inputs.dtype)
    return Batch(inputs)


@functools.cache
def check_joiner_kernels(device: torch.device, dtype: torch.dtype) -> None:
    if os.environ.get("ALIGNLOSS_SKIP_SELF_CHECK", "") not in ("", "0"):
        return
    for ours, right in zip(_step(device, dtype), _step(torch.device("cpu"), dtype)):
        # There is room for the rounding of bfloat16.
        if not (ours - right).norm() <= 0.05 * right.norm():
            raise RuntimeError(
                f"the joiner's kernels fail their self check on {device}, in {dtype}. Please "
                "report this, with the output of `python -m alignloss check`. "
                "ALIGNLOSS_SKIP_SELF_CHECK=1 skips the check"
            )


def _step(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The logits are far enough apart that both passes skip nodes."""
    seeded: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    samples, frames, positions, units, classes = 2, 11, 6, 140, 9
    shapes = ((samples, frames, units), (samples, positions, units), (classes, units), (classes,))
    inputs = [torch.randint(-8, 9, x, **seeded).to(device, dtype) / 16 for x in shapes]
    targets = torch.randint(1, classes, (samples, positions - 1), **seeded)
    lengths = [torch.tensor(x, device="cpu") for x in ((frames, 7), (positions - 1, 2))]
    keys = torch.randint(2**31, (units + samples * frames * positions,), **seeded).int() | 1
    options = (dtype, "tanh", 0.25, 0, None, 0.0, 0.0, 0.0)
    arguments: list[Any] = [*inputs, targets, *lengths, keys.to(device), *options]
    batch, wanted = Batch(Inputs(*arguments), always_bounds=True), [True] * 4
    loss, totals = batch.forward(wanted)
    gradients = batch.backward(wanted, torch.ones_like(loss), totals, are_equal=True)
    return [x.to("cpu") for x in (loss, *gradients) if x is not None]
