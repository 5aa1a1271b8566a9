"""Checks of integer tensors that never make the host wait for a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _binding
from .._core.arguments import are_known
from .._core.errors import ArgumentError


def check_integers(name: str, tensor: Tensor, shape: tuple[int | str, ...]) -> None:
    """A name in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if tensor.dtype not in (torch.int64, torch.int32):
        raise ArgumentError(f"{name} has type {tensor.dtype}, but must be int64 or int32")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape)
    ):
        form = ", ".join(map(str, shape))
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must be ({form})")


def check_sizes(shape: tuple[int, ...], like: Tensor) -> None:
    """For a lattice (B, T, S + 1, C), before anything of its size is made."""
    if are_known(*shape):
        _binding.check_sizes(shape, (), like.is_cuda, ArgumentError)


def require_all(is_valid: Tensor, name: str, values: Tensor, *rule: object) -> None:
    """Names the first of `values` that is not valid, if they are on the host."""
    if is_valid.is_cpu and not torch.compiler.is_compiling() and not is_valid.all():
        index = is_valid.logical_not().nonzero()[0].tolist()
        value, wanted = values[tuple(index)].tolist(), " ".join(map(str, rule))
        raise ArgumentError(f"{name}{index} is {value}, but must be {wanted}")
