"""Gives SpeechBrain's recipes our CTC loss, fused transducer step and CTC prefix scores."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _frameworks, _known_code
from ._patches import Patches

with _frameworks.required("speechbrain"), _frameworks.required("torch", "speechbrain"):
    import speechbrain
    from torch import Tensor

    from ._hypotheses.speechbrain import serve_prefix_scores
    from .torch._autograd.reduction import reduce
    from .torch._core.arguments import check_reduction
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_method
    from .torch._patch import toolkits
    from .torch._patch.announce import announce_transducer

__all__ = ["install", "uninstall"]

_patches = Patches()
# `transducer_loss` imports its kernels on each call, so a recipe that has bound it is served.
_MODULES = (
    "speechbrain.integrations.numba.transducer_loss",
    "speechbrain.nnet.loss.transducer_loss",  # Before 1.1.
)
_KERNELS = ("cu_kernel_forward", "cu_kernel_backward", "cu_kernel_compute_grad", "Transducer")
_KNOWN_KERNELS = ("02f81ec6", "363db54a")  # SpeechBrain 1.0 and 1.1.


def install() -> None:
    """Serves SpeechBrain's `ctc_loss`, `transducer_loss` and joiner, with no need of Numba.

    The loss that is reported and the gradients are SpeechBrain's own: it reports each loss divided
    by its frames, and trains on the sum of the losses whatever the reduction. Its beam
    searches get our CTC prefix scores, through `CTCScorer`.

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
    version = getattr(speechbrain, "__version__", None)
    with _patches.serving("SpeechBrain", version):
        kernels = _module_of_the_kernels()
        from speechbrain.nnet.transducer.transducer_joint import Transducer_joint

        toolkits.serve_pytorchs_losses(_patches)
        _patches.wrap(Transducer_joint, "forward", fused_method)
        try:
            stock = importlib.import_module(kernels).Transducer
        except ImportError:
            _patches.provide_module(kernels, Transducer=type("Transducer", (), {"apply": _loss}))
        else:
            _patches.set(stock, "apply", staticmethod(_where_we_can(stock.apply)))
        serve_prefix_scores(_patches, version)


def uninstall() -> None:
    """Restores SpeechBrain's own code.

    Examples:
        >>> import alignloss.speechbrain
        >>> alignloss.speechbrain.install()
        >>> alignloss.speechbrain.uninstall()
    """
    _patches.undo()


def _module_of_the_kernels() -> str:
    files = {
        name: Path(speechbrain.__path__[0]).parent / f"{name.replace('.', '/')}.py"
        for name in _MODULES
    }
    name = next((x for x in _MODULES if files[x].exists()), _MODULES[0])
    _known_code.expect(files[name], _KERNELS, _KNOWN_KERNELS)
    return name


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
    announce_transducer("SpeechBrain's Numba transducer loss", log_probs)
    reported = reduce(losses / frames.to(losses.device), reduction)
    return toolkits.reported_as(reported, losses if reduction == "none" else losses.sum())
