"""Gives ESPnet's speech models our CTC loss, fused transducer step and CTC prefix scores."""

from __future__ import annotations

import builtins
import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

from . import _frameworks, _known_code
from ._patches import Patches
from .k2._module import new_k2

with _frameworks.required("espnet2", "espnet"), _frameworks.required("torch", "espnet"):
    import espnet2
    import torch
    from torch import Tensor

    from ._hypotheses.espnet import serve_prefix_scores
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_head, fused_method
    from .torch._patch import toolkits
    from .torch._patch.announce import announce_transducer

__all__ = ["install", "uninstall"]

_patches = Patches()
_WARP_TRANSDUCER = "warprnnt_pytorch"
_PRUNED_LOSS = "_calc_k2_transducer_pruned_loss"
# Its digests in 202402 to 202511, and in 202611. Other code might need more of k2 than we have.
_KNOWN_PRUNED_LOSSES = {"66feb9aa", "e11a7d45"}


def install() -> None:
    """Serves ESPnet's CTC and transducer models, with no need of warp-transducer or k2.

    The loss that is reported and the gradients are ESPnet's own. Call it in each worker before the
    model is built, or start ESPnet with `python -m alignloss run`, which does so.

    Its beam searches get our CTC prefix scores. They are exact unless you have set a window.

    Examples:
        >>> import torch, alignloss.espnet
        >>> alignloss.espnet.install()
        >>> from warprnnt_pytorch import RNNTLoss  # As ESPnet does. It need not be installed.
        >>> labels = torch.tensor([[1]]).int(), torch.tensor([2]).int(), torch.tensor([1]).int()
        >>> round(RNNTLoss()(torch.zeros(1, 2, 2, 2), *labels).item(), 4)  # (N, T, U + 1, C)
        1.3863
        >>> alignloss.espnet.uninstall()
    """
    if _patches:
        return
    version = getattr(espnet2, "__version__", None)
    with _patches.serving("ESPnet", version):
        from espnet2.asr.ctc import CTC
        from espnet2.asr_transducer.espnet_transducer_model import ESPnetASRTransducerModel as Model
        from espnet2.asr_transducer.joint_network import JointNetwork

        toolkits.serve_pytorchs_losses(_patches)
        _patches.wrap(JointNetwork, "forward", fused_method)
        _patches.wrap(CTC, "forward", lambda forward: fused_head(forward, _ctc_head))
        if hasattr(Model, _PRUNED_LOSS):  # Older versions have none.
            _known_code.expect(inspect.getfile(Model), [_PRUNED_LOSS], _KNOWN_PRUNED_LOSSES)
            _patches.wrap(Model, _PRUNED_LOSS, _with_our_k2)
        try:
            stock = importlib.import_module(_WARP_TRANSDUCER).RNNTLoss
        except ImportError:
            _patches.provide_module(_WARP_TRANSDUCER, RNNTLoss=RNNTLoss)
        else:
            _patches.wrap(stock, "forward", _where_we_can)
        serve_prefix_scores(_patches, version)


def uninstall() -> None:
    """Restores ESPnet's own code. A model that was built without warp-transducer keeps our loss.

    Examples:
        >>> import alignloss.espnet
        >>> alignloss.espnet.install()
        >>> alignloss.espnet.uninstall()
    """
    _patches.undo()


class RNNTLoss(torch.nn.Module):
    """Stands in for warp-transducer's, whose blank is class 0."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", fastemit_lambda: float = 0.0
    ) -> None:
        super().__init__()
        self.blank, self.reduction, self.fastemit_lambda = blank, reduction, fastemit_lambda

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        fastemit = getattr(self, "fastemit_lambda", 0.0)  # Only ESPnet's fork has it.
        losses = toolkits.transducer_losses(
            acts, (labels, act_lens, label_lens), self.blank, fastemit
        )
        announce_transducer("warp-transducer's RNN-T loss", acts)
        return toolkits.reduce_like_warp_transducer(losses, self.reduction)


def _where_we_can(stock_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock_forward)
    def forward(loss: Any, acts: Tensor, *labels: Tensor, **named: Tensor) -> Tensor:
        return (RNNTLoss.forward if is_served(acts) else stock_forward)(
            loss, acts, *labels, **named
        )

    return forward


def _ctc_head(ctc: Any, *_: Any, **__: Any) -> Any:
    return ctc.ctc_lo if ctc.ctc_type == "builtin" else None


def _with_our_k2(stock: Any) -> Callable[..., Tensor]:
    """The method's own `import k2` gives the stand-in. ESPnet's other uses need the real one."""
    k2 = new_k2()

    def import_module(name: str, *arguments: Any) -> Any:
        return k2 if name == "k2" else builtins.__import__(name, *arguments)

    own_builtins = {"__builtins__": vars(builtins) | {"__import__": import_module}}

    @functools.wraps(stock)
    def pruned_loss(model: Any, encoder_out: Tensor, *arguments: Any, **keywords: Any) -> Any:
        method = stock
        if is_served(encoder_out):
            names = stock.__globals__ | own_builtins
            method = types.FunctionType(stock.__code__, names, argdefs=stock.__defaults__)
        return method(model, encoder_out, *arguments, **keywords)

    return pruned_loss
