"""The logits that a group of samples keeps, from its lattices to its gradient."""

from __future__ import annotations

import torch
from torch import Tensor

FIRST_ROUND_SHARE = 7 / 8  # Of the room. Later rounds add few nodes, but all over the lattice.


class KeptLogits:
    """Each round's first rows, for as long as they fit."""

    def __init__(self, buffer: Tensor, nodes: int) -> None:
        self.buffer = buffer
        self._places = buffer.new_full((nodes,), -1, dtype=torch.int64)
        self._rows, self._is_whole = 0, True

    def room_for(self, nodes: Tensor) -> Tensor:
        """Memory for the logits of the first so many of these nodes."""
        start, count = self._rows, len(nodes)
        if start + count > len(self.buffer):
            self._is_whole = False
            count = len(self.buffer) - start if start else int(len(self.buffer) * FIRST_ROUND_SHARE)
        self._rows += count
        self._places[nodes[:count]] = torch.arange(start, self._rows, device=nodes.device)
        return self.buffer[start : self._rows]

    def places(self, nodes: Tensor) -> Tensor:
        """The rows of these nodes, up to the first that has none. Finding that waits for a GPU."""
        places = self._places[nodes]
        return places if self._is_whole else places[: int(((places < 0).cumsum(0) == 0).sum())]
