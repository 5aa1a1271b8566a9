"""A loss scale of our own, as the caller's comes only with the backward pass.

In float16 the logits' gradient would underflow without one. Ours is as large as the gradient and
its product with the weight can bear. Its product with the hidden rows sums over many nodes, and so
is shrunk again before it is rounded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .inputs import Inputs

_LARGEST = 2.0**15


def own_scale(inputs: Inputs, frames: Tensor, counts: Tensor) -> Tensor:
    """A power of two, on the device. The host reads no value."""
    # A row of the gradient sums to at most 2 in size, for each of TDT's two softmaxes.
    sizes = [4 * largest(inputs.weight), frames.new_ones((), dtype=torch.float32)]
    if inputs.activation not in ("tanh", "sigmoid"):
        encoded = largest(_unpadded_sizes(inputs.encoder_out, frames))
        predicted = largest(_unpadded_sizes(inputs.predictor_out, counts + 1))
        sizes.append((encoded + predicted) * max(abs(inputs.negative_slope), 1))
    most = torch.stack(sizes).max().clamp(max=_LARGEST) * (1 + inputs.fastemit_lambda)
    return (_LARGEST / most).log2().floor().exp2()


def largest(values: Tensor) -> Tensor:
    """The size of the largest that is finite, in float32, or 0."""
    if not values.numel():
        return values.new_zeros((), dtype=torch.float32)
    return values.abs().nan_to_num_(0, 0).max().float()


def _unpadded_sizes(side: Tensor, lengths: Tensor) -> Tensor:
    is_read = torch.arange(side.shape[1], device=side.device) < lengths[:, None]
    return side.abs().amax(2).where(is_read, 0) if side.numel() else side


def shrinkage(dtype: torch.dtype, shape: Sequence[int]) -> float:
    """For a sum over a lattice of this shape, where a path visits a node of each anti-diagonal."""
    samples, frames, positions = shape
    return 0.5 ** (samples * (frames + positions)).bit_length() if dtype == torch.float16 else 1


@contextlib.contextmanager
def wide_sums(factor: Tensor) -> Iterator[None]:
    """cuBLAS may otherwise round parts of a sum to float16, before it shrinks them."""
    settings = torch.backends.cuda.matmul
    was_allowed = (
        factor.dtype == torch.float16
        and factor.is_cuda
        and settings.allow_fp16_reduced_precision_reduction
    )
    if was_allowed:
        settings.allow_fp16_reduced_precision_reduction = False
    try:
        yield
    finally:
        if was_allowed:
            settings.allow_fp16_reduced_precision_reduction = True
