"""Puts our CTC loss behind Paddle's own names, for tensors on the CPU."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _binding, _frameworks, _known_code, _report
from ._numpy import arrays
from ._numpy.labels import Labels
from ._patches import Patches
from ._warnings import warn_of_blank_label, warn_once

with _frameworks.required("paddle"):
    import paddle

__all__ = ["install", "uninstall"]

_patches = Patches()
_COLUMN_IN_MEAN = (
    "label_lengths has the shape (N, 1), so Paddle's mean divides every sample's loss by every "
    "sample's length. Ours does the same. To divide each by its own, pass the shape (N,)."
)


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
    with _patches.serving("Paddle", paddle.__version__):
        functional = paddle.nn.functional
        _expect_known_code(functional.loss.__file__)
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


@functools.cache
def _expect_known_code(file: str) -> None:
    """The digests are those of Paddle 2.6, 3.0 to 3.2, and 3.3."""
    _known_code.expect(file, ["ctc_loss"], {"bfb51588", "bf7a1d6c", "23cceb3d"})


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
                message = "Paddle's own CTC loss runs on a GPU and in static graphs."
                warn_once("paddle", message, is_lost_gain=True)
            newer = {"zero_infinity": True} if zero_infinity else {}  # Since Paddle 3.3.
            return stock(log_probs, *integers, blank, reduction, norm_by_times, **newer)
        if reduction not in ("none", "mean", "sum"):
            raise ValueError(f"reduction is {reduction!r}, but must be 'none', 'mean' or 'sum'")
        if log_probs.dtype in (paddle.float16, paddle.bfloat16):
            log_probs = log_probs.astype("float32")
        call = _Call(
            log_probs, integers, blank, zero_infinity or always_zero_infinity, norm_by_times
        )
        is_trained = paddle.is_grad_enabled() and not log_probs.stop_gradient
        losses = call.forward(for_gradient=is_trained)
        losses = _in_graph(losses, log_probs, call) if is_trained else _as_tensor(losses)
        _report.took_over("Paddle's CTC loss", "cpu", _report.NO_FUSING, is_training=is_trained)
        if reduction == "mean":  # An empty target counts as one label, where stock divides by 0.
            if label_lengths.ndim == 2:
                warn_once("column of lengths", _COLUMN_IN_MEAN)
            return (losses / label_lengths.astype(losses.dtype).clip(min=1)).mean()
        return losses.sum() if reduction == "sum" else losses

    return ctc_loss


class _Call:
    """Despite their name, Paddle's `log_probs` are (T, N, C) logits. They are read in place."""

    def __init__(
        self, logits: Any, integers: Any, blank: int, zero_infinity: bool, norm_by_times: bool
    ) -> None:
        self._logits, self._version = logits.detach(), logits.inplace_version
        targets, *lengths = (x.numpy() for x in integers)
        scores = arrays.as_scores(_as_array(self._logits), "TNC", targets)
        self._scores = arrays.batch_major(scores, "TNC")
        lengths = [x[:, 0] if x.shape[1:] == (1,) else x for x in lengths]
        self._labels = Labels(self._scores.shape, targets, *lengths)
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
        return loss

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
            gradient_strides=arrays.element_strides(_as_array(gradient).swapaxes(0, 1)),
            scale=scale,
            **self._saved,
        )
        return gradient


def _in_graph(losses: arrays.Array, logits: Any, call: _Call) -> Any:
    """`losses` as a tensor whose gradient is `call.backward`.

    A `PyLayer` would crash in its second backward pass. So a view of the logits takes the losses
    as its data, and a hook turns their gradient into that of the logits, which its node passes on.
    """
    if 0 in logits.shape:  # Paddle runs no hook on an empty gradient.
        return _as_tensor(losses) + logits.sum((0, 2))
    # Hooks live as long as the loss, so after the first pass they must not keep the logits. The
    # product keeps its factor, and with it the call, for just as long as the graph is retained.
    ones = _Keeper(losses.shape, losses.dtype)
    ones[:], ones.call = 1, call
    retained, due = weakref.ref(call), [call]

    def before_the_product_lets_go(_: Any) -> None:
        if not due and (again := retained()):
            due.append(again)

    def gradient(upstream: Any) -> Any:
        if not due:
            raise RuntimeError("ctc_loss inside `recompute` has only one backward pass")
        return due.pop().backward(upstream)

    with paddle.amp.auto_cast(enable=False):
        # `get_tensor` does not keep its owner alive, so each needs a name.
        view, values = logits.transpose((0, 1, 2)), _as_tensor(losses)
        view.get_tensor()._share_data_with(values.get_tensor())
        result = view * _as_tensor(ones)
    view.register_hook(gradient)
    result.register_hook(before_the_product_lets_go)
    return result


class _Keeper(np.ndarray[Any, Any]):
    call: _Call


def _as_tensor(array: arrays.Array) -> Any:
    """It shares the array's memory, and keeps the array alive."""
    return paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)


def _as_array(tensor: Any) -> arrays.Array:
    """It shares the tensor's memory. Paddle 2.6 has no `__dlpack__`."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("paddle."))
    if 0 in tensor.shape:  # It has no address.
        return np.empty(tensor.shape, dtype)
    interface = {"version": 3, "typestr": dtype.str, "data": (tensor.data_ptr(), False)}
    interface["shape"] = tuple(tensor.shape)
    interface["strides"] = tuple(dtype.itemsize * x for x in tensor.strides)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))
