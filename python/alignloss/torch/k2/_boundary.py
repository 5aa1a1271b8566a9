"""k2's `boundary`: the part of each sample's lattice that its paths cross."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd.upload import on_device
from ._checks import check_integers, require_all


class Boundary(NamedTuple):
    """Each is (B, 1), to broadcast along frames or symbols."""

    s_begin: Tensor
    t_begin: Tensor
    s_end: Tensor
    t_end: Tensor

    def has_frames(self, frames: int) -> Tensor:
        t = torch.arange(frames, device=self.t_end.device)
        return (self.t_begin <= t) & (t < self.t_end)

    def has_symbols(self, symbols: int) -> Tensor:
        s = torch.arange(symbols, device=self.s_end.device)
        return (self.s_begin <= s) & (s < self.s_end)

    def has_positions(self, s: Tensor) -> Tensor:
        """For `s` that broadcasts to (B, T, r)."""
        return (self.s_begin[..., None] <= s) & (s <= self.s_end[..., None])

    def lengths(self) -> tuple[Tensor, Tensor]:
        """The (B,) frames and symbols between its ends."""
        return (self.t_end - self.t_begin)[:, 0], (self.s_end - self.s_begin)[:, 0]

    def spoiled_unless(self, is_valid: Tensor) -> Boundary:
        """A fault on a GPU raises no error. With a negative length, its sample's loss is NaN."""
        return Boundary(*(x.where(is_valid, bad) for x, bad in zip(self, (0, 0, 0, -1))))

    def nodes(self, s: Tensor, frames: int, positions: int) -> Tensor:
        """The core's (B, T, r) nodes for positions `s`, counted from the beginning. -1 outside."""
        n = torch.arange(len(self.t_end), device=s.device)[:, None]
        t = torch.arange(frames, device=s.device) - self.t_begin
        first = (n * frames + t) * positions - self.s_begin
        is_inside = self.has_frames(frames)[..., None] & self.has_positions(s)
        return torch.where(is_inside, first[..., None] + s, -1)


def as_boundary(
    boundary: Tensor | None, samples: int, symbols: int, frames: int, device: torch.device
) -> Boundary:
    if boundary is None:
        ends = (0, 0, symbols, frames)
        return Boundary(*(torch.full((samples, 1), end, device=device) for end in ends))
    check_integers("boundary", boundary, (samples, 4))
    is_valid = _is_valid(boundary, symbols, frames)
    rule = "[s_begin, t_begin, s_end, t_end] in order, within"
    require_all(is_valid, "boundary", boundary, rule, symbols, "symbols and", frames, "frames")
    box = Boundary(*on_device(boundary, device).long().split(1, 1))
    return box.spoiled_unless(is_valid[:, None]) if boundary.device == device else box


def _is_valid(boundary: Tensor, symbols: int, frames: int) -> Tensor:
    begins, ends = boundary[:, :2], boundary[:, 2:]
    is_ordered = ((begins >= 0) & (begins <= ends)).all(1)
    return is_ordered & (ends[:, 0] <= symbols) & (ends[:, 1] <= frames)
