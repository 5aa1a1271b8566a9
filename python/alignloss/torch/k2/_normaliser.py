"""logsumexp(am[t] + lm[s]) for all t and s, from float64 log-probabilities.

It is one matrix product, except at nodes where am and lm disagree by over 640 in every class. Those
underflow there, and add their logs instead, a few nodes at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from .._autograd.operators import first_order

# A sum above this has lost nothing to underflow that float64 could have held.
_SMALLEST_EXACT_SUM = 1e-280
_CHUNK_SCORES = 2**18


def log_product(am: Tensor, lm: Tensor) -> Tensor:
    normaliser: Tensor = _operator(am, lm)[0]
    return normaliser


def _forward(am: Tensor, lm: Tensor) -> tuple[Tensor, Tensor]:
    sums = am.exp() @ lm.exp().mT
    result = sums.log()
    for nodes, _, logits in _underflowed(sums, am, lm):
        result.view(-1)[nodes] = logits.logsumexp(1)
    return result, sums


def _backward(
    wanted: Sequence[bool], upstream: Tensor, sums: Tensor, am: Tensor, lm: Tensor
) -> list[Tensor | None]:
    am_probs, lm_probs = am.exp(), lm.exp()
    weights = (upstream / sums).masked_fill_(sums < _SMALLEST_EXACT_SUM, 0)
    gradients = (weights @ lm_probs).mul_(am_probs), (weights.mT @ am_probs).mul_(lm_probs)
    upstream = upstream.flatten()
    for nodes, rows, logits in _underflowed(sums, am, lm):
        shares = logits.softmax(1).mul_(upstream[nodes, None])
        for gradient, of_side in zip(gradients, rows):
            gradient.flatten(0, 1).index_add_(0, of_side, shares)
    return [x if is_wanted else None for x, is_wanted in zip(gradients, wanted)]


def _underflowed(
    sums: Tensor, am: Tensor, lm: Tensor
) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor]]:
    """Nodes, their rows in am and in lm, and their logits."""
    (_, frames, positions), am, lm = sums.shape, am.flatten(0, 1), lm.flatten(0, 1)
    found = (sums < _SMALLEST_EXACT_SUM).flatten().nonzero().flatten()
    step = max(_CHUNK_SCORES // am.shape[1], 1)
    for start in range(0, len(found), step):
        nodes = found[start : start + step]
        rows = nodes // positions, nodes // (frames * positions) * positions + nodes % positions
        logits = am.index_select(0, rows[0]).add_(lm.index_select(0, rows[1]))
        # A node with every class masked keeps a finite normaliser, so its arcs are -inf, not NaN.
        yield nodes, rows, logits.clamp_(min=-1e300)


_operator = first_order(
    "log_product",
    differentiable=("Tensor am", "Tensor lm"),
    others=(),
    kept=["sums"],
    forward=_forward,
    fake_forward=lambda am, lm: tuple(am.new_empty((*am.shape[:2], lm.shape[1])) for _ in range(2)),
    backward=_backward,
)
