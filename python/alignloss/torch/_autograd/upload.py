"""Moves integers to a device by a way that a compiler can trace, and that never waits."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.integers import move, refuse_capture_of
from .operators import declare


def _move(values: Tensor, device: torch.device) -> Tensor:
    refuse_capture_of([values])
    return move(values, device)


_upload = declare(
    "upload_integers(Tensor values, Device device) -> Tensor",
    _move,
    lambda values, device: torch.empty(values.shape, dtype=torch.int64, device=device),
)


def on_device(values: Tensor, device: torch.device) -> Tensor:
    if values.is_cpu and device.type == "cuda":
        uploaded: Tensor = _upload(values.detach(), device)
        return uploaded
    return values.to(device)
