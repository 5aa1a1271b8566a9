"""Arc scores under the joiner am[t] + lm[s], whose (B, T, S + 1, C) logits are never built."""

from __future__ import annotations

import torch
from torch import Tensor

from ._boundary import Boundary
from ._normaliser import log_product


def additive_arcs(
    lm: Tensor,
    am: Tensor,
    labels: Tensor,
    blank: int,
    box: Boundary,
    lm_only_scale: float,
    am_only_scale: float,
) -> tuple[Tensor, Tensor]:
    """The (B, T, S + 1) scores of the blank, and of each position's label in (B, S + 1) `labels`.

    They are float64: its range spares the normaliser, and neither autocast nor TF32 touches it.
    """
    frames, positions = am.shape[1], lm.shape[1]
    # Padding may hold anything, and the matrix product's gradient would spread a NaN.
    am = am.where(box.has_frames(frames)[..., None], 0)
    if not am_only_scale:  # Otherwise k2's unigram reads the padding too.
        lm = lm.where(box.has_positions(torch.arange(positions, device=lm.device)).mT, 0)
    am, lm = am.log_softmax(2, torch.float64), lm.log_softmax(2, torch.float64)

    # Each term is a weight, and what it adds to the blank and to the label.
    terms = [
        (1 - lm_only_scale, am[..., blank, None], am.gather(2, _per_frame(labels, frames))),
        (1 - am_only_scale, lm[..., blank, None].mT, lm.gather(2, labels[..., None]).mT),
    ]
    if joint_scale := 1 - lm_only_scale - am_only_scale:
        normaliser = log_product(am, lm)
        terms.append((-joint_scale, normaliser, normaliser))
    if am_only_scale:
        unigram = (lm.exp().mean((0, 1)) + torch.finfo(lm.dtype).tiny).log()
        normaliser = (am + unigram).logsumexp(2, keepdim=True)
        terms.append(
            (am_only_scale, unigram[blank] - normaliser, unigram[labels][:, None] - normaliser)
        )

    blanks = emissions = am.new_zeros(()).expand(len(am), frames, positions)
    for weight, of_blank, of_label in terms:
        if weight:  # 0 times a mask's -inf would be NaN.
            blanks, emissions = (
                blanks.add(of_blank, alpha=weight),
                emissions.add(of_label, alpha=weight),
            )
    return blanks, emissions


def _per_frame(labels: Tensor, frames: int) -> Tensor:
    return labels[:, None].expand(-1, frames, -1)
