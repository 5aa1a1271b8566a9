"""Gives ESPnet's speech models our CTC loss and our fused transducer step."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from . import _frameworks
from ._patches import Patches

with _frameworks.required("espnet2", "espnet"), _frameworks.required("torch", "espnet"):
    import torch
    from espnet2.asr.ctc import CTC
    from espnet2.asr_transducer.espnet_transducer_model import ESPnetASRTransducerModel
    from espnet2.asr_transducer.joint_network import JointNetwork
    from torch import Tensor
    from torch.overrides import TorchFunctionMode

    from .torch import k2
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_head, fused_method
    from .torch._patch import toolkits

__all__ = ["install", "uninstall"]

_patches = Patches()
_WARP_TRANSDUCER = "warprnnt_pytorch"


def install() -> None:
    """Serves ESPnet's CTC and transducer models, with no need of warp-transducer or k2.

    The loss that is reported and the gradients are ESPnet's own. Call it in each worker before the
    model is built, or start ESPnet with `python -m alignloss run`, which does so.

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
    pruned = ESPnetASRTransducerModel._calc_k2_transducer_pruned_loss
    with _patches.all_or_none():
        toolkits.serve_pytorchs_losses(_patches)
        _patches.set(JointNetwork, "forward", fused_method(JointNetwork.forward))
        _patches.set(CTC, "forward", fused_head(_with_builtin2(CTC.forward), _ctc_head))
        _patches.set(ESPnetASRTransducerModel, pruned.__name__, _with_our_k2(pruned))
        try:
            stock = importlib.import_module(_WARP_TRANSDUCER).RNNTLoss
        except ImportError:
            _patches.provide_module(_WARP_TRANSDUCER, RNNTLoss=RNNTLoss)
        else:
            _patches.set(stock, "forward", _where_we_can(stock.forward))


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


def _with_builtin2(stock_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock_forward)
    def forward(ctc: Any, *arguments: Any, **keywords: Any) -> Tensor:
        context: Any = contextlib.nullcontext()
        if ctc.ctc_type == "builtin2":
            context = _PytorchsOwnCtc()
        with context:
            return stock_forward(ctc, *arguments, **keywords)

    return forward


class _PytorchsOwnCtc(TorchFunctionMode):
    """The type builtin2 calls the loss's node by hand, and drops samples whose gradient is NaN."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.ctc_loss:
            return function(*args, **kwargs or {})
        return torch.ops.aten.ctc_loss(*args, kwargs["blank"], 0, kwargs["zero_infinity"])


class _RaggedTensor:
    """As much of k2's as ESPnet needs to pad its targets."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        self._rows, self._device = rows, torch.device("cpu")

    def to(self, device: torch.device) -> _RaggedTensor:
        self._device = device
        return self

    def pad(self, mode: str, padding_value: int) -> Tensor:
        rows = [torch.tensor(row, dtype=torch.int32) for row in self._rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding_value).to(self._device)


def _with_our_k2(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only this method sees it, as ESPnet's other uses of k2 need the real one."""

    @functools.wraps(stock)
    def pruned_loss(model: Any, encoder_out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        patches = Patches()
        if is_served(encoder_out):
            members = {name: getattr(k2, name) for name in k2.__all__}
            patches.provide_module("k2", RaggedTensor=_RaggedTensor, **members)
        try:
            return stock(model, encoder_out, *arguments, **keywords)
        finally:
            patches.undo()

    return pruned_loss
