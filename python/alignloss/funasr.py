"""Gives FunASR's speech models our CTC loss and our fused transducer step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from . import _frameworks, _known_code
from ._patches import Patches

with _frameworks.required("funasr"), _frameworks.required("torch", "funasr"):
    import funasr
    from torch import Tensor

    from .torch._autograd.reduction import reduce
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_method
    from .torch._patch import toolkits
    from .torch._patch.announce import announce_transducer

__all__ = ["install", "uninstall"]

_patches = Patches()
_CALLER = "_calc_transducer_loss"  # It imports warp_rnnt if the model has no criterion yet.
_KNOWN_CALLERS = {"bb5046a9"}  # FunASR 1.0 to 1.4.


def install() -> None:
    """Serves FunASR's CTC and transducer models, whether made before or after, with no warp_rnnt.

    The joiner is fused. The loss that is reported and the gradients are FunASR's own.

    Examples:
        >>> import torch, alignloss.funasr, alignloss.torch
        >>> alignloss.funasr.install()
        >>> from funasr.models.transducer.joint_network import JointNetwork
        >>> joiner = JointNetwork(output_size=9, encoder_size=4, decoder_size=4)
        >>> logits = joiner(torch.randn(1, 5, 1, 4), torch.randn(1, 1, 3, 4))
        >>> labels = torch.tensor([[7, 2]]), torch.tensor([5]), torch.tensor([2])
        >>> alignloss.torch.rnnt_loss(logits, *labels, blank=0).backward()
        >>> alignloss.torch.fuse_status(joiner).fused
        1
        >>> alignloss.funasr.uninstall()
    """
    if _patches:
        return
    with _patches.serving("FunASR", getattr(funasr, "__version__", None)):
        from funasr.models.transducer.joint_network import JointNetwork
        from funasr.models.transducer.model import Transducer

        _known_code.expect(inspect.getfile(Transducer), [_CALLER], _KNOWN_CALLERS)
        toolkits.serve_pytorchs_losses(_patches)
        _patches.wrap(JointNetwork, "forward", fused_method)
        _patches.wrap(Transducer, _CALLER, _with_our_criterion)


def uninstall() -> None:
    """Restores FunASR's own code.

    Examples:
        >>> import alignloss.funasr
        >>> alignloss.funasr.install()
        >>> alignloss.funasr.uninstall()
    """
    _patches.undo()


def _with_our_criterion(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For one call, so that a saved model does not name us. A user's own criterion is kept."""

    @functools.wraps(stock)
    def caller(model: Any, encoder_out: Tensor, *arguments: Any, **keywords: Any) -> Any:
        before = model.criterion_transducer
        is_stock = before is None or getattr(before, "__module__", None) == "warp_rnnt"
        if not (is_stock and is_served(encoder_out)):
            return stock(model, encoder_out, *arguments, **keywords)
        model.criterion_transducer = _loss
        try:
            return stock(model, encoder_out, *arguments, **keywords)
        finally:
            model.criterion_transducer = before

    return caller


def _loss(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    counts: Tensor,
    *,
    reduction: str,
    blank: int,
    fastemit_lambda: float,
    gather: bool,  # It only saves warp_rnnt memory.
) -> Tensor:
    labels = (targets, frames, counts)
    losses = toolkits.transducer_losses(
        log_probs, labels, blank, fastemit_lambda, from_logits=False
    )
    announce_transducer("FunASR's RNN-T loss", log_probs)
    return reduce(losses, reduction)
