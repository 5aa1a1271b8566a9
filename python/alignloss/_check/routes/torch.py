from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import alignloss.torch

from ..cases import Case
from . import ALL_KINDS, CUDNN_TOLERANCE, CannotRun, Route, Step, torch_fused


def routes(gpus: list[int]) -> Iterator[Route]:
    route = functools.partial(
        Route,
        f"PyTorch {torch.__version__}",
        wait=_wait,
        fetch=lambda case, loss, gradient: (loss.cpu().numpy(), gradient.cpu().numpy()),
    )
    for device in ("cpu", *(f"cuda:{gpu}" for gpu in gpus)):
        ours, cudnn, stock = (functools.partial(_prepare, f, device) for f in _LOSSES)
        yield route(device, ALL_KINDS, ours, stock)
        if device == "cpu" or torch.cuda.is_available():
            fused = functools.partial(torch_fused.prepare, device)
            yield route(f"{device} linear_", ALL_KINDS, fused, cases=torch_fused.LAYER_CASES)
        # PyTorch brings its own cuDNN, which the C interface alone does not find.
        if device != "cpu" and torch.cuda.is_available():
            yield route(f"{device} cuDNN", ("ctc",), cudnn, tolerance=CUDNN_TOLERANCE)


def _wait(results: tuple[Any, Any]) -> None:
    if results[1].is_cuda:
        torch.cuda.synchronize(results[1].device)


def _ours(case: Case, logits: torch.Tensor, *labels: Any, **options: Any) -> Any:
    options |= {"from_logits": True} if case.kind == "ctc" else case.options
    return getattr(alignloss.torch, f"{case.kind}_loss")(logits, *labels, **options)


def _with_cudnn(case: Case, logits: torch.Tensor, *labels: Any, **options: Any) -> Any:
    chosen, reason = alignloss.torch.ctc_backend(logits, *labels, from_logits=True)
    if chosen != "cudnn":
        raise CannotRun(reason)
    return _ours(case, logits, *labels, backend="cudnn", **options)


def _stock(case: Case, logits: torch.Tensor, *labels: Any, **options: Any) -> Any:
    return torch.nn.functional.ctc_loss(logits.log_softmax(-1), *labels, **options)


_LOSSES = (_ours, _with_cudnn, _stock)


def _prepare(loss_of: Callable[..., Any], device: str, case: Case) -> Step:
    if device != "cpu" and not torch.cuda.is_available():
        raise CannotRun("this PyTorch cannot use the GPU")
    logits = torch.tensor(case.logits, device=device, requires_grad=True)
    labels = [torch.tensor(array) for array in case.labels]
    if loss_of is not _with_cudnn:  # The commonest call.
        labels[0] = labels[0].to(device)
    ones = torch.ones(len(case.targets), device=device)

    def step() -> tuple[Any, Any]:
        loss = loss_of(case, logits, *labels, blank=0, reduction="none")
        return loss.detach(), torch.autograd.grad(loss, logits, ones)[0]

    return step
