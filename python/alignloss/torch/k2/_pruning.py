"""The window of positions that each frame keeps."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._autograd.upload import on_device
from .._core import arguments
from .._core.errors import ArgumentError
from ._boundary import as_boundary
from ._checks import check_integers, check_sizes, require_all


@torch.no_grad()
def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int
) -> Tensor:
    """The (B, T, r) positions with the most occupancy, among which a path always survives.

    r is `s_range`, cut to S + 1. In the regular type it is raised, with a warning, where a sample
    has too many symbols for its frames. To learn that, the host waits once for a GPU.

    `px_grad` and `py_grad` are the occupancies that `rnnt_loss_simple` returns.
    See Kuang et al. (2022), "Pruned RNN-T for fast, memory-efficient ASR training".

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> lm, am, symbols = torch.zeros(1, 2, 2), torch.zeros(1, 2, 2), torch.tensor([[1]])
        >>> _, occupancies = k2.rnnt_loss_simple(lm, am, symbols, 0, return_grad=True)
        >>> k2.get_rnnt_prune_ranges(*occupancies, torch.tensor([[0, 0, 1, 2]]), s_range=2).tolist()
        [[[0, 1], [0, 1]]]
    """
    arguments.check_scores("px_grad", px_grad, (3,), "(B, S, T + 1) or (B, S, T)")
    arguments.check_scores("py_grad", py_grad, (3,), "(B, S + 1, T)")
    samples, positions, frames = py_grad.shape
    is_regular = px_grad.shape[2] == frames + 1
    if px_grad.shape != (samples, positions - 1, frames + is_regular):
        raise ArgumentError(
            f"px_grad has shape {tuple(px_grad.shape)}, but beside py_grad {tuple(py_grad.shape)} "
            f"must be ({samples}, {positions - 1}, {frames + 1} or {frames})"
        )
    check_sizes((samples, frames, positions, 1), py_grad)
    if s_range < 1:
        raise ArgumentError(f"s_range is {s_range}, but must be at least 1")
    box = as_boundary(boundary, samples, positions - 1, frames, py_grad.device)

    width = min(s_range, positions)
    if is_regular and samples and width < positions:
        frame_counts, symbol_counts = box.lengths()
        per_frame = (symbol_counts + frame_counts - 1) // frame_counts.clamp(min=1)
        needed = min(int(per_frame.max()) + 1, positions)
        if needed > width:
            warnings.warn(
                f"s_range is raised from {width} to {needed}, to leave a path", stacklevel=3
            )
            width = needed

    blanks_inside = py_grad.unfold(1, width, 1).sum(3)
    symbols_entering = pad(px_grad[:, : positions - width, :frames], (0, 0, 1, 0))
    start = (blanks_inside - symbols_entering).argmax(1)

    # The last frame's window must hold the last position, and the first frame's the first.
    t = torch.arange(frames, device=start.device)
    start = start.where(t < box.t_end - 1, box.s_end - width + 1)
    start = start.maximum(box.s_begin - width + 1).clamp(0, positions - width)
    # It never falls, and rises by no more than a path can climb in a frame.
    climb = (width - 1 if is_regular else 1) * (t - box.t_begin).clamp(min=0)
    start = start.flip(1).cummin(1).values
    start = (start - climb.flip(1)).cummax(1).values.flip(1)
    start = start.minimum(box.s_begin) + climb
    return start[..., None] + torch.arange(width, device=start.device)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The joiner's inputs at `ranges`, each (B, T, r, H), from am (B, T, H), lm (B, S + 1, H).

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> am, lm = torch.zeros(1, 2, 1), torch.tensor([[[10.0], [11], [12]]])
        >>> k2.do_rnnt_pruning(am, lm, torch.tensor([[[0, 1], [1, 2]]]))[1].flatten()
        tensor([10., 11., 11., 12.])
    """
    arguments.check_scores("am", am, (3,), "(B, T, H)")
    arguments.check_scores("lm", lm, (3,), "(B, S + 1, H)")
    if len(am) != len(lm):
        raise ArgumentError(f"am has {len(am)} samples, but lm has {len(lm)}")
    samples, positions, features = lm.shape
    check_sizes((samples, am.shape[1], positions, max(features, 1)), lm)
    check_ranges(ranges, (samples, am.shape[1], "s_range"), positions)
    first = positions * torch.arange(samples, device=lm.device)
    rows = first[:, None, None] + on_device(ranges, lm.device)
    lm_pruned = lm.flatten(0, 1).index_select(0, rows.flatten()).view(*ranges.shape, features)
    return am[:, :, None].expand(*ranges.shape, am.shape[2]), lm_pruned


def check_ranges(ranges: Tensor, shape: tuple[int | str, ...], positions: int) -> None:
    check_integers("ranges", ranges, shape)
    check_sizes((*ranges.shape, 1), ranges)
    is_valid = (ranges >= 0) & (ranges < positions)
    require_all(is_valid, "ranges", ranges, "a position from 0 to", positions - 1)
