"""Checks and conversions that the public functions share. All of them can be compiled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ... import _binding
from ..._numpy.labels import check_length_shape
from .errors import ArgumentError, translated
from .problem import DTYPES

if TYPE_CHECKING:
    Lengths = Tensor | Sequence[int] | int
else:  # TorchScript reads this. There, PyTorch's own loss takes only tensors too.
    Lengths = Tensor
# Targets, input lengths and target lengths, as the user gave them.
GivenLabels = tuple[Tensor, Lengths, Lengths]


def check_scores(name: str, scores: Tensor, dimensions: tuple[int, ...], form: str) -> None:
    check_tensor(name, scores)
    if scores.dim() not in dimensions:
        raise ArgumentError(f"{name} has shape {tuple(scores.shape)}, but must be {form}")
    if scores.dtype not in DTYPES:
        raise ArgumentError(
            f"{name} has type {scores.dtype}, but must be float16, bfloat16, float32 or float64"
        )
    if not (scores.is_cpu or scores.is_cuda or scores.is_meta):
        raise ArgumentError(
            f"{name} is on {scores.device}, but must be on the CPU or a CUDA device"
        )


def check_tensor(name: str, value: Tensor) -> None:
    if type(value) is not Tensor and (not isinstance(value, Tensor) or _is_masked(value)):
        wanted = "have no mask" if isinstance(value, Tensor) else "be a tensor"
        raise ArgumentError(f"{name} is a {type(value).__name__}, but must {wanted}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"reduction is {reduction!r}, but must be 'none', 'mean' or 'sum'")


def check_labels(labels: tuple[Tensor, Any, Any], shape: Sequence[int], on_gpu: bool) -> None:
    """Checks the sizes of a batch whose scores have this batch-major shape, before any copy."""
    check_tensor("targets", labels[0])
    target_shape = labels[0].shape
    if not are_known(*shape, *target_shape):
        return
    _binding.check_sizes(tuple(shape), tuple(target_shape), on_gpu, ArgumentError)
    names = ("input_lengths" if len(shape) == 3 else "logit_lengths", "target_lengths")
    for name, lengths in zip(names, labels[1:]):
        sizes = (len(lengths),) if type(lengths) is range else getattr(lengths, "shape", shape[:1])
        if sizes != shape[:1] and are_known(*sizes) and math.prod(sizes) != shape[0]:
            with translated():
                check_length_shape(name, tuple(sizes), shape[0])


def are_known(*sizes: int) -> bool:
    """Comparing a symbolic size would tie a graph to its value, so its operators check later."""
    return not torch.compiler.is_compiling() and set(map(type, sizes)) <= {int}


def own(values: Tensor) -> Tensor:
    """Integers that the caller cannot change unnoticed before the backward pass.

    A GPU's are not copied, which would take a launch. Autograd guards them once they are saved.
    """
    if torch.compiler.is_compiling():
        return values
    return values.clone() if values.is_cpu else values.detach()


def as_own_tensors(labels: GivenLabels) -> tuple[Tensor, Tensor, Tensor]:
    return own(labels[0]), own(as_lengths(labels[1])), own(as_lengths(labels[2]))


def as_lengths(lengths: Lengths) -> Tensor:
    lengths = as_integer_tensor("lengths", lengths)
    return lengths if lengths.dim() == 1 else lengths.reshape(-1)


def as_integer_tensor(name: str, values: Lengths) -> Tensor:
    if type(values) is not Tensor and _is_masked(values):
        raise ArgumentError(f"{name} are a masked array, whose mask would be ignored")
    if isinstance(values, Tensor):
        return values
    try:
        return torch.tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} are not an array of numbers: {error}") from None


def _is_masked(values: object) -> bool:
    if isinstance(values, (list, tuple)):
        return any(_is_masked(x) for x in values)
    return isinstance(values, (np.ma.MaskedArray, torch.masked.MaskedTensor))


def as_plain_lengths(lengths: Lengths) -> Tensor | list[int]:
    """A list of their own, unless they are on a GPU."""
    if type(lengths) is not Tensor or lengths.dim() != 1:
        if isinstance(lengths, (list, tuple)) and all(type(x) is int for x in lengths):
            return list(lengths)
        lengths = as_lengths(lengths)
    return lengths.detach() if lengths.is_cuda else lengths.tolist()


def wants_gradient(scores: Tensor) -> bool:
    return scores.requires_grad and torch.is_grad_enabled()
