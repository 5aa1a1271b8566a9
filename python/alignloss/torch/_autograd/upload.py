"""Moves integers to a device by a way that a compiler can trace and a CUDA graph can capture."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.integers import move
from .operators import declare

_upload = declare(
    "upload_integers(Tensor values, Device device) -> Tensor",
    move,
    lambda values, device: torch.empty(values.shape, dtype=torch.int64, device=device),
)


def on_device(values: Tensor, device: torch.device) -> Tensor:
    if values.is_cpu and device.type == "cuda":
        uploaded: Tensor = _upload(values.detach(), device)
        return uploaded
    return values.to(device)
