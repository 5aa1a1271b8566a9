"""What a stand-in's values are, in the terms of the losses that own their output layer.

A checkpoint makes the same values twice, so meanings are compared by what they hold.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from .status import Call

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def are_same(first: Tensor | None, second: Tensor | None) -> bool:
    """Bit for bit. Neither an address nor a version proves that, as `.data` goes round both."""
    if first is second or first is None or second is None:
        return first is second
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(*(x.view(_BITS[x.itemsize]) for x in (first, second)))


class Mask(NamedTuple):
    """Dropout's, as transducer/dropout.py makes it from keys."""

    unit_keys: Tensor  # (H,)
    node_keys: Tensor  # (N, T, U + 1)
    kept_share: float

    def matches(self, other: Mask | None) -> bool:
        return (
            other is not None
            and self.kept_share == other.kept_share
            and are_same(self.unit_keys, other.unit_keys)
            and are_same(self.node_keys, other.node_keys)
        )


class Noise(NamedTuple):
    """The factor of dropout, which PyTorch makes empty, then fills with a mask, and then scales."""

    hidden: Hidden
    mask: Mask | None = None
    is_scaled: bool = False


class Hidden(NamedTuple):
    """An output layer's input: `dropout(activation(sum of sides))`."""

    call: Call
    sides: tuple[Tensor, ...]  # A joiner's (N, T, H) and (N, U + 1, H), or a CTC head's one input.
    wanted: tuple[bool, ...]  # Which of them may be asked for a gradient.
    activation: str | None = None
    negative_slope: float = 0.01
    mask: Mask | None = None
    is_cast: bool = False

    @property
    def is_joiner(self) -> bool:
        return len(self.sides) == 2

    @property
    def is_ready(self) -> bool:
        """Whether a fused loss can make it."""
        return bool(self.activation) or not self.is_joiner

    def matches(self, other: object) -> bool:
        """Up to the rounding of a cast."""
        return (
            isinstance(other, Hidden)
            and (self.activation, self.negative_slope) == (other.activation, other.negative_slope)
            and (self.mask.matches(other.mask) if self.mask else other.mask is None)
            and len(self.sides) == len(other.sides)
            and all(map(are_same, self.sides, other.sides))
        )


class Factors(NamedTuple):
    hidden: Hidden
    weight: Tensor  # A copy, as an optimiser or FSDP may change or free the weight.
    is_weight_wanted: bool
    rows: int


@dataclasses.dataclass(eq=False)
class Product:
    factors: Factors | None  # None once it has been computed, which frees the copies.


class Logits(NamedTuple):
    """A product and its bias, up to a constant in each row."""

    product: Product
    bias: Tensor | None
    is_bias_wanted: bool
    normalised: range | None = None  # The classes of the latest log-softmax.
