"""Upper bounds on a transducer's arcs, from three of each node's logits.

The three are the blank's, the next label's, and one for the rest: the mean logit of some other
tokens plus the log of their number. By Jensen's inequality that is at most the log-sum-exp of all
the other tokens, whichever are chosen. So a softmax of the three can only overrate an arc. Each is
also moved by as much as rounding could move the true logit.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._core.problem import real_type
from .hidden import HiddenLayer
from .output_layer import OutputLayer

_BLOCK_NUMBERS = 1 << 19  # Of the hidden layer or the weight at once, to stay in cache.
# A token is ordinary if its bias is this near to the others', and its row at most this many times
# as long. A masked one would drag the mean down, and cancel the sum when it is taken out again.
_BIAS_RANGE, _LENGTH_RATIO = 20, 16


def bounding_arcs(
    hidden: HiddenLayer,
    layer: OutputLayer,
    labels: tuple[Tensor, Tensor, Tensor],
    blank: int,
    tokens: int,
) -> Tensor | None:
    """(N, T, U + 1, 2 + D): log-probabilities for the blank, the next label and D durations.

    None if a true logit might be NaN or +inf, which only computing every node would show.
    """
    rows = _BoundingRows(layer, blank, tokens)
    product_type, real, width = layer.weight.dtype, real_type(layer.weight), layer.weight.shape[1]
    targets, frames, counts = (x.long() for x in labels)
    arcs = layer.weight.new_empty((*hidden.shape, 2 + len(layer.weight) - tokens), dtype=real)
    first_label = 0
    for n, (length, count) in enumerate(zip(frames.tolist(), counts.tolist())):
        target = targets[n] if targets.dim() == 2 else targets[first_label:]
        first_label += count
        if not length:
            continue
        # The last position has no label, and any token but the blank can stand in.
        following = torch.cat([target[:count], target.new_tensor([(blank + 1) % tokens])])
        weights, biases, row_lengths = (x.to(real) for x in rows.before(following))
        products, norms = [], []
        step = max(_BLOCK_NUMBERS // max((count + 1) * width, 1), 1)
        for start in range(0, length, step):
            block = slice(start, min(start + step, length))
            values = hidden.block(n, block, count + 1).to(product_type).to(real)
            products.append(torch.baddbmm(biases[..., None], weights, values.mT, alpha=layer.gain))
            norms.append(torch.linalg.vector_norm(values, dim=2)[:, None])
        hidden_lengths = layer.gain * torch.cat(norms, 2)
        if not rows.highest_logit(float(hidden_lengths.max())) < torch.finfo(product_type).max:
            return None
        # Rounding errors add up at random over a dot product (Higham and Mary 2019).
        sum_error = math.sqrt(width) * torch.finfo(real).eps
        arcs[n, :length, : count + 1] = _overrated(
            torch.cat(products, 2),
            following == blank,
            relative=sum_error + torch.finfo(product_type).eps / 2,
            absolute=sum_error * row_lengths[..., None] * hidden_lengths,
            lowest=torch.finfo(product_type).min,
        ).permute(2, 0, 1)
    return arcs


def _overrated(
    logits: Tensor, is_blank_label: Tensor, relative: float, absolute: Tensor, lowest: float
) -> Tensor:
    """From (positions, 3 + D, frames) logits, each known only to within those errors."""
    away, towards = logits * (1 + relative), logits * (1 - relative)
    high, low = away.maximum(towards) + absolute, away.minimum(towards) - absolute
    low.masked_fill_(low < lowest, -math.inf)  # The true one may have overflowed.
    low[is_blank_label, 1] = -math.inf  # No token may count twice.
    of_tokens = high[:, :2] - low[:, :3].logsumexp(1, keepdim=True)
    of_durations = high[:, 3:] - low[:, 3:].logsumexp(1, keepdim=True)
    # A probability of 1 is always a bound, and serves where -inf has met -inf.
    return torch.cat([of_tokens, of_durations], 1).nan_to_num_(0, 0, -math.inf).clamp_(max=0)


class _BoundingRows:
    """The output layer's rows for those logits. Sums are in double, as terms leave them again."""

    def __init__(self, layer: OutputLayer, blank: int, tokens: int) -> None:
        self._weight, self._blank, self._tokens = layer.weight, blank, tokens
        step = max(_BLOCK_NUMBERS // max(layer.weight.shape[1], 1), 1)
        self._lengths = torch.cat([x.double().norm(dim=1) for x in layer.weight.split(step)])
        self._bias = torch.zeros_like(self._lengths) if layer.bias is None else layer.bias.double()

        # The blank and a label may stand far above the rest, but not three tokens.
        bias, lengths = self._bias[:tokens], self._lengths[:tokens]
        self._centre = bias.topk(3).values[2].nan_to_num(0, 0, 0)
        is_ordinary = (bias - self._centre).abs() <= _BIAS_RANGE
        is_ordinary &= lengths <= _LENGTH_RATIO * lengths.where(is_ordinary, math.nan).nanmedian()
        is_ordinary[blank] = False
        self._is_ordinary = is_ordinary
        parts = zip(layer.weight[:tokens].split(step), is_ordinary.split(step))
        self._weight_total = sum(x[kept].sum(0, dtype=torch.float64) for x, kept in parts)
        self._bias_total = (bias - self._centre)[is_ordinary].sum()
        self._ordinary_length = lengths.where(is_ordinary, 0).max()

    def highest_logit(self, hidden_length: float) -> float:
        return float(self._lengths.max() * hidden_length + self._bias.max().clamp(min=0))

    def before(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the position before each label: 3 + D rows, their biases, and their lengths."""
        classes = torch.arange(self._tokens - 3, len(self._weight)).repeat(len(labels), 1)
        classes[:, 0], classes[:, 1] = self._blank, labels
        weights, biases, lengths = (
            self._weight[classes].double(),
            self._bias[classes],
            self._lengths[classes],
        )

        is_counted = self._is_ordinary[labels]
        others = (self._is_ordinary.sum() - is_counted.long()).double()
        divisors = others.clamp(min=1)
        weight_sums = self._weight_total - weights[:, 1].where(is_counted[:, None], 0)
        bias_sums = self._bias_total - (biases[:, 1] - self._centre).where(is_counted, 0)
        weights[:, 2] = weight_sums / divisors[:, None]
        biases[:, 2] = self._centre + bias_sums / divisors + others.log()
        lengths[:, 2] = self._ordinary_length
        return weights, biases, lengths
