"""Targets and lengths, from tensors on any device to the arrays that the core reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _binding
from ..._numpy import labels as checks
from .._autograd import internals
from .errors import translated

# Targets, input lengths and target lengths.
Labels = tuple[Tensor, Tensor | list[int], Tensor | list[int]]
# Arguments for `_binding.Problem`, and what they point at.
Description = tuple[dict[str, Any], object]

_WIDTHS = {torch.int32: 4, torch.int64: 8}


def describe(
    labels: Labels, sizes: Sequence[int], input_name: bytes, scores: Tensor
) -> Description:
    """For scores whose batch-major shape is `sizes`."""
    (targets, frames, counts), samples = labels, sizes[0]
    if scores.is_cuda:
        refuse_capture_of(labels)
        if any(isinstance(x, Tensor) and x.is_cuda for x in labels):
            return _describe_on_device(labels, sizes, input_name, scores.device)
    frames = frames if isinstance(frames, list) else frames.tolist()
    counts = counts if isinstance(counts, list) else counts.tolist()
    if targets.is_cpu and _are_integers(frames, samples) and _are_integers(counts, samples):
        shape, width = targets.shape, _WIDTHS.get(targets.dtype)
        is_flat = len(shape) == 1
        if width and (is_flat or (len(shape) == 2 and shape[0] == samples)):
            targets = targets.contiguous()
            return {
                "targets": (targets.data_ptr(), width, b"targets"),
                "input_lengths": (frames, 8, input_name),
                "target_lengths": (counts, 8, b"target_lengths"),
                "max_target_length": min(max([0, *counts]), shape[0]) if is_flat else shape[1],
                "flat_target_count": shape[0] if is_flat else None,
            }, targets
    with translated():  # Other types are converted, and faults named, as for NumPy.
        checked = checks.Labels(sizes, as_array(targets), frames, counts, input_name.decode())
    return checked.describe(), checked


def refuse_capture_of(integers: Sequence[object]) -> None:
    """A graph would keep a host tensor's values, and silently ignore what it is refilled with."""
    if is_capturing() and any(isinstance(x, Tensor) and not x.is_cuda for x in integers):
        raise RuntimeError(
            "a CUDA graph is being captured, but the targets or lengths are tensors on the host, "
            "which a replay would not read again. Move them to the GPU before the capture"
        )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def without_targets(shape: Sequence[int], frames: Tensor, counts: Tensor) -> Labels:
    """For a lattice whose targets are never read."""
    return counts.new_empty((shape[0], max(shape[2] - 1, 0)), dtype=torch.int32), frames, counts


def _are_integers(values: list[int], count: int) -> bool:
    """Lists come from one tensor or from checked Python integers, so the first shows their type."""
    is_integer = len(values) == count > 0 and type(values[0]) is int
    return is_integer and min(values) >= -(2**63) and max(values) < 2**63


def as_array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def as_tensor(lengths: Tensor | list[int]) -> Tensor:
    return torch.tensor(lengths, device="cpu") if isinstance(lengths, list) else lengths


def _describe_on_device(
    labels: Labels, sizes: Sequence[int], input_name: bytes, device: torch.device
) -> Description:
    """No value on the GPU is read, as that would make the host wait."""
    targets, frames, counts = labels[0], as_tensor(labels[1]), as_tensor(labels[2])
    samples = sizes[0]
    with translated():
        checks.check_target_shape(tuple(targets.shape), samples, has_lengths=True)
        checks.check_length_shape(input_name.decode(), tuple(frames.shape), samples)
        checks.check_length_shape("target_lengths", tuple(counts.shape), samples)
        if frames.is_floating_point() and frames.is_cpu:
            checks.refuse_shares(input_name.decode(), as_array(frames), sizes[1])
    if frames.is_floating_point() and frames.is_cuda and sizes[1] > 1:
        frames = frames.where((frames > 1).any() | (frames == 0), -1)  # Shares give NaN.
    longest, is_flat = targets.shape[-1], targets.dim() == 1
    if is_flat and not counts.is_cuda:
        longest = int(min(longest, max([0, *counts.tolist()])))
    arrays = [move(x, device) for x in (targets, frames, counts)]
    places = [(x.data_ptr(), x.element_size()) for x in arrays]
    return {
        "targets": (*places[0], b"targets"),
        "input_lengths": (*places[1], input_name),
        "target_lengths": (*places[2], b"target_lengths"),
        "max_target_length": longest,
        "flat_target_count": len(targets) if is_flat else None,
        "integers_on_device": True,
    }, arrays


def move(values: Tensor, device: torch.device) -> Tensor:
    if not values.is_cuda:
        return _upload(values, device)
    return _whole(values).to(device).contiguous()


def _upload(values: Tensor, device: torch.device) -> Tensor:
    """As kernel arguments, since PyTorch refuses to capture a copy from pageable memory."""
    values = _whole(values).long().contiguous()
    moved = torch.empty(values.shape, dtype=torch.int64, device=device)
    if not moved.is_cuda:
        return moved.copy_(values)
    with torch.cuda.device_of(moved):
        _binding.upload_integers(values.data_ptr(), values.numel(), moved.data_ptr(), stream(moved))
    return moved


def _whole(values: Tensor) -> Tensor:
    if values.is_floating_point():  # -1 is neither label nor length, so its sample gets NaN.
        values = torch.where(values.frac() == 0, values, -1)
    return values if values.dtype in _WIDTHS else values.long()


current_gpu = internals.current_gpu


def stream(tensor: Tensor) -> int:
    return internals.raw_stream(tensor.get_device())
