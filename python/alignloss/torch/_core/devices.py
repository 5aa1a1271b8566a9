"""Whether our kernels can run on a device. If not, a drop-in leaves the call to its original."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ... import _binding
from ..._warnings import warn_once
from .._autograd.internals import constant_while_compiling, raw_stream


def is_served(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and _serves_gpu(tensor.device.index))


def is_on_usable_gpu(tensor: Tensor) -> bool:
    """With no warning, for the searches that can go to the CPU instead."""
    return tensor.is_cuda and not _obstacle(tensor.device.index)


@constant_while_compiling
def _serves_gpu(index: int) -> bool:
    if obstacle := _obstacle(index):
        warn_once(
            obstacle, f"the original losses run on cuda:{index}, as {obstacle}.", is_lost_gain=True
        )
    return not obstacle


@functools.cache
def _obstacle(index: int) -> str:
    if torch.version.hip:
        return "this PyTorch is for ROCm, and our kernels are for CUDA"
    if not torch.cuda.is_available():  # The tensor is a compiler's fake.
        return ""
    try:
        with torch.cuda.device(index):
            _binding.prepare_gpu(raw_stream(index))
    except _binding.Unavailable as error:
        return str(error)
    return ""
