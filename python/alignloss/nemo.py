"""Gives NeMo's speech models our CTC loss and our fused transducer step."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _frameworks
from ._patches import Patches

with _frameworks.required("nemo"), _frameworks.required("torch", "nemo"):
    import torch
    from nemo.collections.asr.losses import rnnt as stock
    from nemo.collections.asr.modules.rnnt import RNNTJoint
    from torch import Tensor

    from .torch import tdt_loss
    from .torch._core.devices import is_served
    from .torch._fused.deferred import fused_method
    from .torch._patch import toolkits

__all__ = ["install", "uninstall"]

_patches = Patches()
# The names of the losses that we compute, and the options that NeMo reads for each.
_OPTIONS = {
    "warprnnt": (),
    "warprnnt_numba": ("fastemit_lambda", "clamp"),
    "tdt": ("fastemit_lambda", "clamp", "durations", "sigma", "omega"),
}
_OPTIONS["default"] = _OPTIONS["warprnnt_numba"]


def install() -> None:
    """Serves NeMo's CTC, RNN-T and TDT models, whether made before or after, with no need of Numba.

    The loss that is reported and the gradients are NeMo's own. Multi-blank transducers, TDT with a
    `clamp`, and the reference and graph losses stay with NeMo.

    Examples:
        >>> import torch, alignloss.nemo
        >>> alignloss.nemo.install()
        >>> from nemo.collections.asr.losses.rnnt import RNNTLoss
        >>> RNNTLoss(num_classes=1)(
        ...     log_probs=torch.zeros(1, 2, 2, 2).log_softmax(-1),  # (N, T, U + 1, C)
        ...     targets=torch.tensor([[0]]),
        ...     input_lengths=torch.tensor([2]),
        ...     target_lengths=torch.tensor([1]),
        ... )
        tensor(1.3863)
        >>> alignloss.nemo.uninstall()
    """
    if _patches:
        return
    with _patches.all_or_none():
        toolkits.serve_pytorchs_losses(_patches)
        _patches.set(
            RNNTJoint, "joint_after_projection", fused_method(RNNTJoint.joint_after_projection)
        )
        _patches.set(stock, "resolve_rnnt_loss", _resolver(stock.resolve_rnnt_loss))
        for loss in (stock.RNNTLossNumba, stock.TDTLossNumba) if stock.NUMBA_RNNT_AVAILABLE else ():
            _patches.set(loss, "forward", _where_we_can(loss.forward))


def uninstall() -> None:
    """Restores NeMo's own code. A model that was built without Numba keeps our loss.

    Examples:
        >>> import alignloss.nemo
        >>> alignloss.nemo.install()
        >>> alignloss.nemo.uninstall()
    """
    _patches.undo()


class TransducerLoss(torch.nn.Module):
    """Stands in for NeMo's inner loss where that is not installed, and has its attributes."""

    def __init__(
        self,
        blank: int,
        fastemit_lambda: float = 0.0,
        clamp: float = -1.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
        omega: float = 0.0,
    ) -> None:
        super().__init__()
        self.blank, self.reduction = blank, "none"
        self.fastemit_lambda, self.clamp = fastemit_lambda, max(float(clamp), 0.0)
        self.durations, self.sigma, self.omega = durations and list(durations), sigma, omega

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        return _loss(self, acts, (labels, act_lens, label_lens))


def _resolver(resolve: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resolve)
    def resolve_rnnt_loss(
        loss_name: str, blank_idx: int, loss_kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = dict(loss_kwargs or {})
        is_ours = loss_name in _OPTIONS and not (loss_name == "tdt" and given.get("clamp", 0) > 0)
        has_stock = loss_name != "warprnnt" and stock.NUMBA_RNNT_AVAILABLE
        if not is_ours or (has_stock and stock.RNNT_LOSS_RESOLVER[loss_name].is_available):
            return resolve(loss_name, blank_idx, loss_kwargs)
        options = {name: given.pop(name) for name in _OPTIONS[loss_name] if name in given}
        stock._warn_unused_additional_kwargs(loss_name, given)
        return TransducerLoss(blank_idx, **options)

    return resolve_rnnt_loss


def _where_we_can(stock_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock_forward)
    def forward(
        loss: Any, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor
    ) -> Tensor:
        if not is_served(acts) or (getattr(loss, "durations", None) and loss.clamp):
            return stock_forward(loss, acts, labels, act_lens, label_lens)
        return _loss(loss, acts, (labels, act_lens, label_lens))

    return forward


def _loss(settings: Any, acts: Tensor, labels: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    durations, fastemit, clamp = (
        getattr(settings, "durations", None),
        settings.fastemit_lambda,
        settings.clamp,
    )
    # On a share `omega` of its steps, TDT trains its tokens with the plain loss.
    if durations and random.uniform(0, 1) >= settings.omega:
        options = {"durations": durations, "blank": settings.blank, "sigma": settings.sigma}
        losses = tdt_loss(acts, *labels, reduction="none", fastemit_lambda=fastemit, **options)
    else:
        acts = acts[..., : -len(durations)] if durations else acts
        if clamp and acts.is_cpu and acts.requires_grad:
            # NeMo clamps before the upstream gradient on a GPU, but after it on the CPU.
            acts, clamp = acts.view_as(acts), 0.0
            acts.register_hook(lambda gradient: gradient.clamp(-settings.clamp, settings.clamp))
        losses = toolkits.transducer_losses(acts, labels, settings.blank, fastemit, clamp)
    if (
        acts.requires_grad or acts.is_cuda or durations
    ):  # Its CPU code does not scale in evaluation.
        losses = toolkits.reported_as(losses * (1 + fastemit), losses)
    return toolkits.reduce_like_warp_transducer(losses, settings.reduction)
