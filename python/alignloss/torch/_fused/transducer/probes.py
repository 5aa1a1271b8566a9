"""The few rows of an output layer from which src/joiner/bounds.h bounds a transducer's arcs."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.problem import real_type
from ..layer import OutputLayer
from .hidden import padded

# A token is ordinary if its bias is this near to the others', and its row at most this many times
# as long. A masked one would drag the mean down, and cancel the sum when it is taken out again.
_BIAS_RANGE, _LENGTH_RATIO = 20, 16
# What cutting both factors to TF32's 11 bits, or to bfloat16's 8, can take from a product.
_CUT_FACTORS = {"tf32": 2.0**-9, "high": 2.0**-9, "bf16": 2.0**-6, "medium": 2.0**-6}


class Probes(NamedTuple):
    """Each pair is padded rows, and their biases and errors, as joiner.h describes them."""

    shared: tuple[Tensor, Tensor]
    own: tuple[Tensor, Tensor]
    relative_error: float
    longest_hidden: Tensor


def make_probes(layer: OutputLayer, next_labels: Tensor, blank: int, tokens: int) -> Probes:
    """For the (N, U + 1) positions that these tokens follow. The host reads no value."""
    real, product = real_type(layer.weight), torch.finfo(layer.weight.dtype)
    classes, units = layer.classes, layer.weight.shape[1]
    weight = layer.weight[:classes].to(real)
    bias = weight.new_zeros(classes) if layer.bias is None else layer.bias[:classes].to(real)
    lengths = torch.linalg.vector_norm(weight, dim=1) * layer.gain
    # Rounding errors add up at random over a dot product (Higham and Mary 2019).
    rounding, cut = torch.finfo(real).eps, _error_of_cut_factors(layer.weight)
    sum_error = (math.sqrt(units) + 2) * rounding
    terms = torch.stack([bias, lengths * (sum_error + cut)], 1)
    label_rows, label_terms = weight[next_labels], terms[next_labels]
    label_terms[..., 1].masked_fill_(next_labels == blank, math.inf)  # No token may count twice.

    # The blank and a label may stand far above the rest, but not three tokens.
    centre = bias[:tokens].topk(3).values[2].nan_to_num(0, 0, 0)
    offsets = bias[:tokens].double() - centre
    is_ordinary = offsets.abs() <= _BIAS_RANGE
    in_order = lengths[:tokens].where(is_ordinary, math.inf).sort().values
    median = in_order[(is_ordinary.sum(0, keepdim=True) - 1) // 2]  # `median` would wait for a GPU.
    is_ordinary &= lengths[:tokens] <= _LENGTH_RATIO * median
    is_ordinary[blank].fill_(False)
    offsets = offsets.where(is_ordinary, 0)

    # The mean of the ordinary tokens, without the label.
    is_counted = is_ordinary[next_labels]
    others = is_ordinary.sum() - is_counted.double()
    shares = 1 / others.clamp(min=1)
    other_rows = is_ordinary.to(real) @ weight[:tokens] - label_rows * is_counted[..., None]
    other_rows *= shares.to(real)[..., None]
    other_bias = centre + (offsets.sum() - offsets[next_labels]) * shares + others.log()
    mean_error = 3 * (sum_error + cut + math.sqrt(tokens) * rounding)
    other_error = lengths[:tokens].where(is_ordinary, 0).max() * mean_error
    other_terms = torch.stack([other_bias.to(real), other_error.expand_as(other_bias)], 2)

    def shared(x: Tensor) -> Tensor:
        return torch.cat([x[blank, None], x[tokens:]])

    own_rows = padded(torch.stack([label_rows, other_rows], 2)).mul_(layer.gain)
    return Probes(
        (padded(shared(weight)).mul_(layer.gain), shared(terms)),
        (own_rows, torch.stack([label_terms, other_terms], 2)),
        sum_error + product.eps / 2,
        (product.max - bias.max().clamp(min=0)) / lengths.max(),
    )


def _error_of_cut_factors(weight: Tensor) -> float:
    if weight.dtype != torch.float32:
        return 0
    backend = torch.backends.cuda if weight.is_cuda else torch.backends.mkldnn
    # From PyTorch 2.9 on, the older function raises if the newer setting has been used.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return _CUT_FACTORS.get(precision or torch.get_float32_matmul_precision(), 0)
