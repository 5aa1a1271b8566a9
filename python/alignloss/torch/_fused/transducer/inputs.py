"""All that a fused transducer step takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """In the operators' order. The options that are missing here cannot be fused."""

    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor
    dropout_keys: Tensor | None
    dtype: torch.dtype  # Of the products.
    activation: str
    dropout: float
    blank: int
    durations: list[int] | None
    sigma: float
    fastemit_lambda: float
    delay_penalty: float
    negative_slope: float = 0.01
    allow_blank_labels: bool = False


DIFFERENTIABLE = 4  # So many come first.
