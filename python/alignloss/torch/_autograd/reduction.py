"""From each sample's loss to the one that is returned."""

from __future__ import annotations

from torch import Tensor


def reduce(losses: Tensor, reduction: str, label_counts: Tensor | None = None) -> Tensor:
    """With `label_counts`, the mean first divides each loss by its count, as CTC's does.

    An empty target counts as one label, and the mean of no samples is 0.
    """
    if reduction == "none":
        return losses
    if reduction == "mean" and label_counts is not None:
        losses = losses / label_counts.clamp(min=1).to(losses.dtype)
    # Without the comparison, PyTorch 2.4 compiles anew for each batch size.
    return losses.mean() if reduction == "mean" and losses.numel() > 0 else losses.sum()


def spread(
    upstream: Tensor, samples: int, reduction: str, label_counts: Tensor | None = None
) -> Tensor:
    """The backward pass of `reduce`, for the losses that reduce without autograd."""
    each = upstream.expand(samples)
    if reduction != "mean":
        return each
    return each / (samples if label_counts is None else samples * label_counts.clamp(min=1))
