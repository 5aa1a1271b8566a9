"""What the `install` of each toolkit on PyTorch needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._patches import Patches
from .._autograd.reduction import reduce
from .._rnnt import LOSS
from .install import install_for, uninstall_for


def serve_pytorchs_losses(patches: Patches) -> None:
    install_for(patches)
    patches.on_undo(lambda: uninstall_for(patches))


def transducer_losses(
    logits: Tensor,
    labels: tuple[Tensor, Tensor, Tensor],
    blank: int,
    fastemit_lambda: float = 0.0,
    clamp: float = 0.0,
    from_logits: bool = True,
) -> Tensor:
    """Each sample's RNN-T loss. As in the toolkits' own, a label may be the blank."""
    options = {"blank": blank, "from_logits": from_logits, "clamp": clamp, "delay_penalty": 0.0}
    options |= {"fastemit_lambda": fastemit_lambda, "allow_blank_labels": True}
    return LOSS.compute(logits, labels, "none", options)


def reported_as(value: Tensor, loss: Tensor) -> Tensor:
    """`value`, with the gradient of `loss`. Toolkits report other numbers than they train on."""
    result: Tensor = _Reported.apply(loss, value.detach())
    return result


def reduce_like_warp_transducer(losses: Tensor, reduction: str | None) -> Tensor:
    """Its sum and its mean have the shape (1,), and any other word means none."""
    return reduce(losses, reduction)[None] if reduction in ("sum", "mean") else losses


class _Reported(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
