"""Gives NeMo's speech models our CTC loss and our fused transducer step."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _frameworks, _known_code, _report
from ._patches import Patches

with _frameworks.required("nemo"), _frameworks.required("torch", "nemo"):
    import nemo
    import torch
    from torch import Tensor

    from .torch import tdt_loss
    from .torch._core.devices import is_served
    from .torch._core.unevaluated import Unevaluated
    from .torch._fused.deferred import fused_method
    from .torch._patch import toolkits
    from .torch._patch.announce import announce_transducer

__all__ = ["install", "uninstall"]

_patches = Patches()
# The names of the losses that we compute, and the options that NeMo reads for each.
_OPTIONS = {
    "warprnnt": (),
    "warprnnt_numba": ("fastemit_lambda", "clamp"),
    "tdt": ("fastemit_lambda", "clamp", "durations", "sigma", "omega"),
}
_OPTIONS["default"] = _OPTIONS["warprnnt_numba"]
# The code that sets the scale of the losses and their gradients, as it is from NeMo 2.2 to 3.0.
_KNOWN_CODE = (
    ("rnnt_pytorch.py", ["_RNNTNumba", "_TDTNumba", "RNNTLossNumba", "TDTLossNumba"], "ec093276"),
    ("rnnt.py", ["rnnt_loss_cpu", "rnnt_loss_gpu", "tdt_loss_gpu"], "4c15e3d3"),
    ("utils/rnnt_helper.py", ["compute_costs_data"], "4ffa3902"),
    ("utils/cpu_utils/cpu_rnnt.py", ["CPURNNT", "LogSoftmaxGradModification"], "3e6c93a1"),
    ("utils/cuda_utils/gpu_rnnt.py", ["GPURNNT", "GPUTDT"], "7dc1cfa6"),
    (
        "utils/cuda_utils/gpu_rnnt_kernel.py",
        ["compute_grad_kernel", "compute_tdt_grad_kernel"],
        "f66b2efd",
    ),
)
_KNOWN_RESOLVER = "5871d312"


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
    with _patches.serving("NeMo", getattr(nemo, "__version__", None)):
        folder = Path(nemo.__path__[0], "collections/asr")
        for file, names, known in _KNOWN_CODE:
            _known_code.expect(folder / "parts/numba/rnnt_loss" / file, names, [known])
        _known_code.expect(folder / "losses/rnnt.py", ["resolve_rnnt_loss"], [_KNOWN_RESOLVER])
        from nemo.collections.asr.losses import rnnt as stock
        from nemo.collections.asr.modules.rnnt import RNNTJoint

        toolkits.serve_pytorchs_losses(_patches)
        _patches.wrap(RNNTJoint, "joint_after_projection", fused_method)
        _patches.wrap(stock, "resolve_rnnt_loss", functools.partial(_resolver, stock))
        for loss in (stock.RNNTLossNumba, stock.TDTLossNumba) if stock.NUMBA_RNNT_AVAILABLE else ():
            _patches.wrap(loss, "forward", _where_we_can)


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


def _resolver(stock: ModuleType, resolve: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resolve)
    def resolve_rnnt_loss(
        loss_name: str, blank_idx: int, loss_kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = dict(loss_kwargs or {})
        is_ours = loss_name in _OPTIONS and not (loss_name == "tdt" and given.get("clamp", 0) > 0)
        has_stock = loss_name != "warprnnt" and stock.NUMBA_RNNT_AVAILABLE
        if loss_name not in _OPTIONS:
            _report.lost(f"NeMo's own loss {loss_name} runs, as we have none like it.")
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
        if has_clamp := getattr(loss, "durations", None) and loss.clamp:
            _report.lost("NeMo's own TDT loss runs, as ours has no clamp. Set `clamp` to -1.")
        if has_clamp or not is_served(acts):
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
            if isinstance(acts, Unevaluated):  # The hook below would need them in any case.
                acts.values_for("the loss's clamp")
            acts, clamp = acts.view_as(acts), 0.0
            acts.register_hook(lambda gradient: gradient.clamp(-settings.clamp, settings.clamp))
        losses = toolkits.transducer_losses(acts, labels, settings.blank, fastemit, clamp)
    announce_transducer(f"NeMo's Numba {'TDT' if durations else 'RNN-T'} loss", acts)
    # Its CPU code does not scale in evaluation.
    if acts.requires_grad or acts.is_cuda or durations:
        losses = toolkits.reported_as(losses * (1 + fastemit), losses)
    return toolkits.reduce_like_warp_transducer(losses, settings.reduction)
