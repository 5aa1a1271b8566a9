"""Dropout whose mask at a node can be had without any other node's."""

from __future__ import annotations

import torch
from torch import Tensor


def draw_dropout_keys(encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
    """An odd random number for each hidden unit, and then one for each node.

    A node keeps a unit if their keys' product modulo 2^32 is large, which is multiply-shift hashing
    (Dietzfelbinger et al. 1997). So its mask does not depend on which other nodes are computed.
    """
    samples, frames, width = encoder_out.shape
    size = (width + samples * frames * predictor_out.shape[1],)
    return torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=encoder_out.device) | 1


def dropout_mask(node_keys: Tensor, unit_keys: Tensor, dropout: float) -> Tensor:
    """1 for the units that are kept, and 0 for the others."""
    return (node_keys * unit_keys).ge_(least_kept(dropout))


def least_kept(dropout: float) -> int:
    return min(round(dropout * 2**32), 2**32 - 1) - 2**31


def dropout_gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0
