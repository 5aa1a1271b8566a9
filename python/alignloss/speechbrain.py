"""Gives SpeechBrain's recipes our CTC loss and our fused transducer step."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from . import _frameworks
from ._patches import Patches

with _frameworks.required("speechbrain"), _frameworks.required("torch", "speechbrain"):
    from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
    from torch import Tensor

    from .torch._autograd.reduction import reduce
    from .torch._core.arguments import check_reduction
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_method
    from .torch._patch import toolkits

__all__ = ["install", "uninstall"]

_patches = Patches()
# `transducer_loss` imports this on each call, so a recipe that has bound that function is served.
_KERNELS = "speechbrain.integrations.numba.transducer_loss"


def install() -> None:
    """Serves SpeechBrain's `ctc_loss`, `transducer_loss` and joiner, with no need of Numba.

    The loss that is reported and the gradients are SpeechBrain's own: it reports each loss divided
    by its frames, and trains on the sum of the losses whatever the reduction.

    Examples:
        >>> import torch, alignloss.speechbrain
        >>> alignloss.speechbrain.install()
        >>> from speechbrain.nnet.losses import transducer_loss
        >>> logits, shares = torch.zeros(1, 2, 2, 2), torch.ones(1)  # (N, T, U + 1, C)
        >>> transducer_loss(logits, torch.tensor([[1]]), shares, shares, blank_index=0)
        tensor(0.6931)
        >>> alignloss.speechbrain.uninstall()
    """
    if _patches:
        return
    with _patches.all_or_none():
        toolkits.serve_pytorchs_losses(_patches)
        _patches.set(Transducer_joint, "forward", fused_method(Transducer_joint.forward))
        try:
            stock = importlib.import_module(_KERNELS).Transducer
        except ImportError:
            _patches.provide_module(_KERNELS, Transducer=type("Transducer", (), {"apply": _loss}))
        else:
            _patches.set(stock, "apply", staticmethod(_where_we_can(stock.apply)))


def uninstall() -> None:
    """Restores SpeechBrain's own code.

    Examples:
        >>> import alignloss.speechbrain
        >>> alignloss.speechbrain.install()
        >>> alignloss.speechbrain.uninstall()
    """
    _patches.undo()


def _where_we_can(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(log_probs: Tensor, *rest: Any) -> Tensor:
        return (_loss if is_served(log_probs) else stock)(log_probs, *rest)

    return apply


def _loss(
    log_probs: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, blank: int, reduction: str
) -> Tensor:
    check_reduction(reduction)
    losses = toolkits.transducer_losses(
        log_probs, (labels, frames, counts), blank, from_logits=False
    )
    reported = reduce(losses / frames.to(losses.device), reduction)
    return toolkits.reported_as(reported, losses if reduction == "none" else losses.sum())
