"""Text-to-speech's monotonic alignment search, on the device that holds the scores."""

from __future__ import annotations

import torch
from torch import Tensor

from .._binding import MONOTONIC, check_sizes
from .._numpy import monotonic
from ._autograd.operators import declare
from ._core import arguments
from ._core.devices import is_on_usable_gpu
from ._core.errors import ArgumentError, translated
from ._core.integers import as_array, without_targets
from ._core.problem import Problem


def maximum_path(value: Tensor, mask: Tensor, *, layout: str = "NLT") -> Tensor:
    """`alignloss.maximum_path` on the CPU or a GPU. The result has no gradient.

    The host never waits for a GPU, so there a mask that is no rectangle gives its sample NaN.

    `value`, `mask` and the result are (N, L, T) for L tokens and T frames, or (N, T, L) with
    `layout="NTL"`. See Kim et al. (2020), "Glow-TTS".

    Examples:
        >>> import torch, alignloss.torch
        >>> value = torch.tensor([[[1.0, 1, 0], [0, 0, 1]]])
        >>> alignloss.torch.maximum_path(value, torch.ones_like(value)).sum(2)  # The durations.
        tensor([[2., 1.]])
    """
    arguments.check_scores("value", value, (3,), "(N, L, T) or (N, T, L)")
    arguments.check_tensor("mask", mask)
    monotonic.check_shapes(value, mask, layout, ArgumentError)
    if arguments.are_known(*value.shape) and value.numel():
        check_sizes((*value.shape, 1), (), value.is_cuda, ArgumentError)
    path: Tensor = _operator(value.detach(), mask.detach().to(value.device), layout)
    return path


def _search(value: Tensor, mask: Tensor, layout: str) -> Tensor:
    if is_on_usable_gpu(value) and value.numel():
        return _search_on_gpu(value, mask, layout)
    with translated():
        path = monotonic.search(as_array(value), as_array(mask), layout, torch.get_num_threads())
    return torch.from_numpy(path).to(value.device, value.dtype)


def _search_on_gpu(value: Tensor, mask: Tensor, layout: str) -> Tensor:
    axes = (0, 2, 1) if layout == "NLT" else (0, 1, 2)
    nodes = (value if 1 in value.stride()[1:] else value.contiguous()).permute(axes)[..., None]
    is_used = mask.permute(axes) > 0
    frames, tokens = is_used[:, :, 0].sum(1), is_used[:, 0].sum(1)
    t, u = (torch.arange(size, device=value.device) for size in nodes.shape[1:3])
    rectangles = (t < frames[:, None])[..., None] & (u < tokens[:, None, None])
    frames = frames.where((is_used == rectangles).flatten(1).all(1), -1)
    labels = without_targets(nodes.shape, frames, (tokens - 1).clamp(min=0))
    path, _, totals = Problem(MONOTONIC, nodes, labels).frame_paths(len(t))

    result = value.new_empty(value.shape)
    by_frame = result.permute(axes).copy_(path[..., None] == u)
    by_frame.masked_fill_(is_used & totals.isnan()[:, None, None], torch.nan)
    return result


_operator = declare(
    "maximum_path(Tensor value, Tensor mask, str layout) -> Tensor",
    _search,
    lambda value, *_: value.new_empty(value.shape),
)
