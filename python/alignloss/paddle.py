"""Puts our CTC loss behind Paddle's own names, for tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _binding, _frameworks
from ._numpy import arrays
from ._numpy.labels import Labels
from ._patches import Patches
from ._warnings import warn_of_blank_label, warn_once

with _frameworks.required("paddle"):
    import paddle

__all__ = ["install", "uninstall"]

_patches = Patches()


def install(*, zero_infinity: bool = False) -> None:
    """Makes `paddle.nn.CTCLoss` and `paddle.nn.functional.ctc_loss` run alignloss.

    Static graphs, and tensors that are not on the CPU, stay with Paddle.

    Args:
        zero_infinity: A sample with no alignment costs 0, as in stock. Otherwise it costs `inf`,
            unless the loss's own `zero_infinity` is set.

    Examples:
        >>> import paddle, alignloss.paddle
        >>> alignloss.paddle.install()
        >>> labels = paddle.to_tensor([[1]], "int32"), paddle.to_tensor([3]), paddle.to_tensor([1])
        >>> round(paddle.nn.CTCLoss()(paddle.zeros([3, 1, 2]), *labels).item(), 4)  # (T, N, C)
        0.2877
        >>> alignloss.paddle.uninstall()
    """
    uninstall()
    functional = paddle.nn.functional
    ours = _replacement(functional.ctc_loss, zero_infinity)
    for module in (functional, functional.loss):
        _patches.set(module, "ctc_loss", ours)


def uninstall() -> None:
    """Restores Paddle's own loss.

    Examples:
        >>> import paddle, alignloss.paddle
        >>> original = paddle.nn.functional.ctc_loss
        >>> alignloss.paddle.install()
        >>> alignloss.paddle.uninstall()
        >>> paddle.nn.functional.ctc_loss is original
        True
    """
    _patches.undo()


def _replacement(stock: Callable[..., Any], always_zero_infinity: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def ctc_loss(
        log_probs: Any,
        labels: Any,
        input_lengths: Any,
        label_lengths: Any,
        blank: int = 0,
        reduction: str = "mean",
        norm_by_times: bool = False,
        zero_infinity: bool = False,
    ) -> Any:
        integers = (labels, input_lengths, label_lengths)
        if not (_patches and paddle.in_dynamic_mode() and log_probs.place.is_cpu_place()):
            if _patches:
                warn_once("paddle", "Paddle's own CTC loss runs on a GPU and in static graphs.")
            return stock(log_probs, *integers, blank, reduction, norm_by_times, zero_infinity)
        if reduction not in ("none", "mean", "sum"):
            raise ValueError(f"reduction is {reduction!r}, but must be 'none', 'mean' or 'sum'")
        if log_probs.dtype in (paddle.float16, paddle.bfloat16):
            log_probs = log_probs.astype("float32")
        call = _Call(
            log_probs, integers, blank, zero_infinity or always_zero_infinity, norm_by_times
        )
        is_trained = paddle.is_grad_enabled() and not log_probs.stop_gradient
        losses = _Loss.apply(log_probs, call) if is_trained else call.forward(for_gradient=False)
        if reduction == "mean":  # An empty target counts as one label, where stock divides by 0.
            return (losses / label_lengths.astype(losses.dtype).clip(min=1)).mean()
        return losses.sum() if reduction == "sum" else losses

    return ctc_loss


class _Call:
    """Despite their name, Paddle's `log_probs` are (T, N, C) logits. They are read in place."""

    def __init__(
        self, logits: Any, integers: Any, blank: int, zero_infinity: bool, norm_by_times: bool
    ) -> None:
        self._logits, self._version = logits.detach(), logits.inplace_version
        scores = arrays.as_scores(np.from_dlpack(self._logits), "TNC", integers[0])
        self._scores = arrays.batch_major(scores, "TNC")
        self._labels = Labels(self._scores.shape, *(x.numpy() for x in integers))
        self._problem = arrays.describe(
            _binding.CTC, self._scores, self._labels, blank, zero_infinity=zero_infinity
        )
        self._problem.admit_blank_labels(warn_of_blank_label, _binding.BLANK_LABELS_AFTER_A_BLANK)
        self._norm_by_times = norm_by_times
        self._saved: dict[str, Any] = {}

    def forward(self, for_gradient: bool) -> Any:
        if for_gradient:
            size = self._problem.saved_size()
            self._saved = {"saved": arrays.new_workspace(size), "saved_bytes": size}
        loss = np.empty(len(self._scores), self._scores.dtype)
        self._problem.compute(_binding.GATHER | _binding.LATTICE, loss=loss, **self._saved)
        return paddle.to_tensor(loss, place=paddle.CPUPlace())

    def backward(self, upstream: Any) -> Any:
        if self._logits.inplace_version != self._version:
            raise RuntimeError("ctc_loss's logits were changed in place before its backward pass")
        scale = np.array(upstream.numpy(), self._scores.dtype)
        if self._norm_by_times:  # As in stock, this changes only the gradient.
            scale /= np.maximum(np.asarray(self._labels.input_lengths), 1)
        gradient = paddle.empty_like(self._logits)
        self._problem.compute(
            _binding.SCATTER,
            gradient=gradient.data_ptr(),
            gradient_strides=arrays.element_strides(np.from_dlpack(gradient).swapaxes(0, 1)),
            scale=scale,
            **self._saved,
        )
        return gradient


class _Loss(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, logits: Any, call: _Call) -> Any:
        ctx.call = call
        return call.forward(for_gradient=True)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        return ctx.call.backward(upstream)
