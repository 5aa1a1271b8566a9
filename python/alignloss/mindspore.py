"""Drop-ins for MindSpore's CTC losses, in graph and PyNative modes."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from . import _frameworks, _libraries

with _frameworks.required("mindspore"):
    import mindspore as ms
    from google.protobuf.message import DecodeError
    from mindspore import nn, ops
    from mindspore.common.api import _pynative_executor
    from mindspore.train import mind_ir_pb2

__all__ = ["CTCLoss", "CTCLossV2", "ctc_loss", "relocate"]

_LIBRARY = _libraries.path("mindspore")


def ctc_loss(
    log_probs: ms.Tensor,
    targets: ms.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
) -> tuple[ms.Tensor, ms.Tensor]:
    """Replaces `mindspore.ops.ctc_loss`.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        log_probs: (T, N, C).
        targets: Padded (N, L), or flat.
        input_lengths: (N,), as a tensor or a tuple.
        target_lengths: (N,), as a tensor or a tuple.
        blank: Negative counts from the end.
        reduction: "none", "sum", or "mean", which first divides each loss by its target length.
        zero_infinity: A sample with no alignment costs 0, not `inf`.
        from_logits: Apply log-softmax. Otherwise `log_probs` are used as given.

    Returns:
        The loss, and the forward variables `log_alpha` (N, T, 2L + 1), which have no gradient.
        Those take a pass of their own, which `CTCLoss` skips.

    Examples:
        >>> import mindspore as ms, alignloss.mindspore
        >>> batch = (ms.ops.zeros((3, 1, 2)), ms.Tensor([[1]]), (3,), (1,))
        >>> loss, log_alpha = alignloss.mindspore.ctc_loss(*batch, from_logits=True)
        >>> round(float(loss), 4), log_alpha.shape
        (0.2877, (1, 3, 3))
    """
    _check_options(blank, reduction, zero_infinity, from_logits)
    inputs = _as_inputs(
        log_probs, targets, input_lengths, target_lengths, (blank, zero_infinity, from_logits)
    )
    return _reduced_loss(inputs, reduction), _log_alpha(inputs)


class _Options(nn.Cell):
    def __init__(self, blank: int, reduction: str, zero_infinity: bool, from_logits: bool) -> None:
        super().__init__()
        _check_options(blank, reduction, zero_infinity, from_logits)
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        self.from_logits = from_logits


class CTCLossV2(_Options):
    """Replaces `mindspore.ops.CTCLossV2`: `ctc_loss` with no reduction.

    Examples:
        >>> import mindspore as ms, alignloss.mindspore
        >>> batch = (ms.ops.zeros((3, 1, 2)), ms.Tensor([[1]]), (3,), (1,))
        >>> loss, log_alpha = alignloss.mindspore.CTCLossV2(from_logits=True)(*batch)
        >>> round(float(loss[0]), 4)
        0.2877
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "none",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
    ) -> None:
        if str(reduction).lower() != "none":
            raise ValueError(f"reduction is {reduction!r}, but CTCLossV2 takes only 'none'")
        super().__init__(blank, "none", zero_infinity, from_logits)

    def construct(
        self, log_probs: ms.Tensor, targets: ms.Tensor, input_lengths: Any, target_lengths: Any
    ) -> tuple[ms.Tensor, ms.Tensor]:
        options = (self.blank, self.zero_infinity, self.from_logits)
        inputs = _as_inputs(log_probs, targets, input_lengths, target_lengths, options)
        return _reduced_loss(inputs, "none"), _log_alpha(inputs)


class CTCLoss(_Options):
    """Replaces `mindspore.nn.CTCLoss`: the loss of `ctc_loss`. It also takes unbatched (T, C).

    Examples:
        >>> import mindspore as ms, alignloss.mindspore
        >>> batch = (ms.ops.zeros((3, 1, 2)), ms.Tensor([[1]]), (3,), (1,))
        >>> round(float(alignloss.mindspore.CTCLoss(from_logits=True)(*batch)), 4)
        0.2877
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity, from_logits)

    def construct(
        self, log_probs: ms.Tensor, targets: ms.Tensor, input_lengths: Any, target_lengths: Any
    ) -> ms.Tensor:
        _check_is_tensor("log_probs", log_probs)
        _check_is_tensor("targets", targets)
        reduction = self.reduction
        if log_probs.ndim == 2:
            log_probs = log_probs.expand_dims(1)
            targets = targets.expand_dims(0) if targets.ndim == 1 else targets
            reduction = "sum" if reduction == "none" else reduction
        options = (self.blank, self.zero_infinity, self.from_logits)
        inputs = _as_inputs(log_probs, targets, input_lengths, target_lengths, options)
        return _reduced_loss(inputs, reduction)


def relocate(source: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Copies a MindIR file that was exported elsewhere, so that it loads with this installation.

    MindSpore stores the path of our library in the file. `destination` may be `source`.

    Examples:
        >>> import mindspore as ms, alignloss.mindspore
        >>> labels = (ms.Tensor([[1]]), ms.Tensor([3]), ms.Tensor([1]))
        >>> batch = (ms.ops.zeros((3, 1, 2)), *labels)
        >>> ms.export(alignloss.mindspore.CTCLoss(), *batch, file_name="net", file_format="MINDIR")
        >>> alignloss.mindspore.relocate("net.mindir", "net.mindir")
        >>> graph = ms.load("net.mindir")
    """
    model = mind_ir_pb2.ModelProto()
    try:
        model.ParseFromString(Path(source).read_bytes())
    except DecodeError:
        raise ValueError(f"{source} is not an unencrypted MindIR file") from None
    if not model.HasField("graph"):
        raise ValueError(f"{source} is not an unencrypted MindIR file")
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    for owner in (*model.primitives, *nodes):
        for attribute in owner.attribute:
            if kernel := re.fullmatch(rb".*libalignloss_mindspore\.so(:\w+)", attribute.s):
                attribute.s = os.fsencode(_LIBRARY) + kernel[1]
    with tempfile.TemporaryDirectory(dir=Path(destination).parent) as folder:
        whole = Path(folder, "whole")
        whole.write_bytes(model.SerializeToString())
        whole.replace(destination)


# MindSpore compiles the functions below in graph mode, so they keep to the Python that it parses.


def _check_options(blank: int, reduction: str, zero_infinity: bool, from_logits: bool) -> None:
    if not isinstance(blank, int) or isinstance(blank, bool):
        raise TypeError(f"blank is {blank}, but must be an int")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction}, but must be 'none', 'sum' or 'mean'")
    if not isinstance(zero_infinity, bool) or not isinstance(from_logits, bool):
        raise TypeError("zero_infinity and from_logits must be bool")


def _check_is_tensor(name: str, value: Any) -> None:
    if not isinstance(value, ms.Tensor):
        _check_array(name, value)
        raise TypeError(f"{name} must be a Tensor")


def _as_inputs(
    log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, options: Any
) -> Any:
    _check_is_tensor("log_probs", log_probs)
    _check_is_tensor("targets", targets)
    if log_probs.dtype not in (ms.float32, ms.float64, ms.float16, ms.bfloat16):
        raise TypeError(f"log_probs has type {log_probs.dtype}, but must be floating point")
    if log_probs.ndim != 3:
        raise ValueError(f"log_probs has {log_probs.ndim} dimensions, but must be (T, N, C)")
    if targets.ndim not in (1, 2):
        raise ValueError(f"targets has {targets.ndim} dimensions, but must be (N, L) or flat")
    return (
        log_probs,
        _as_numbers("targets", targets),
        _as_numbers("input_lengths", input_lengths),
        _as_numbers("target_lengths", target_lengths),
        ms.Tensor((options[0], int(options[1]), int(options[2])), ms.int64),
    )


@ops.constexpr(reuse_result=False, check=False)
def _check_array(name: str, values: Any) -> None:
    if objection := _frameworks.objection_to_array(name, values):
        raise _InputError(objection)


def _as_numbers(name: str, values: Any) -> ms.Tensor:
    """Widens to a type that the kernels take, and leaves checking the values to them."""
    if not isinstance(values, ms.Tensor):
        _check_array(name, values)
        values = ms.Tensor(values)
    if values.dtype not in (ms.int32, ms.int64, ms.float32, ms.float64):
        values = values.astype(ms.float64 if values.is_floating_point() else ms.int64)
    return values


def _reduced_loss(inputs: Any, reduction: str) -> ms.Tensor:
    loss = _loss_op(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4])
    if reduction == "mean":
        return (loss / inputs[3].astype(loss.dtype).clip(1, None)).mean()
    return loss.sum() if reduction == "sum" else loss


def _log_alpha(inputs: Any) -> ms.Tensor:
    log_probs, targets, input_lengths, target_lengths, options = ops.stop_gradient(inputs)
    if log_probs.dtype in (ms.float16, ms.bfloat16):
        log_probs = log_probs.astype(ms.float32)
    # The op takes its output's width from the last dimension of this.
    longest = targets
    if targets.ndim == 1:
        lengths = ops.cat((target_lengths.astype(ms.int64).ravel(), ops.zeros(1, ms.int64)))
        longest = ops.arange(lengths.max().clip(0, targets.shape[0]))
    return _log_alpha_op(log_probs, targets, input_lengths, target_lengths, options, longest)


def _loss_bprop(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    options: Any,
    loss: Any,
    loss_gradient: Any,
) -> Any:
    return (
        _gradient_op(log_probs, targets, input_lengths, target_lengths, options, loss_gradient),
        ops.zeros_like(targets),
        ops.zeros_like(input_lengths),
        ops.zeros_like(target_lengths),
        ops.zeros_like(options),
    )


def _loss_type(score_type: Any, *_: Any) -> Any:
    return ms.float64 if score_type == ms.TensorType(ms.float64) else ms.float32


def _score_type(score_type: Any, *_: Any) -> Any:
    return score_type


class _InputError(RuntimeError, ValueError):
    """Code written for MindSpore may catch either base."""


class _WaitingOp(ops.Custom):
    """In PyNative mode, an op queued behind one that refuses its input can crash MindSpore."""

    def __call__(self, *inputs: Any) -> Any:
        try:
            output = super().__call__(*inputs)
            # On a CPU, the first call of `ms.runtime.synchronize` logs an error and does not wait.
            _pynative_executor.sync()
        except RuntimeError as error:
            if cause := re.search("Error message is invalid input: (.*)", str(error)):
                raise _InputError(cause[1]) from None
            raise
        return output


def _op(kind: Any, kernel: str, output_type: Any, bprop: Any = None) -> Any:
    # With no `out_shape`, the library infers it, which dynamic shapes need. MindSpore then reads
    # `reg_op_name`, which it sets itself only for ops that are registered with fixed types.
    op = kind(f"{_LIBRARY}:{kernel}", None, output_type, "aot", bprop)
    return op.add_prim_attr("reg_op_name", kernel).set_device("CPU")


_loss_op = _op(_WaitingOp, "AlignlossCtcLoss", _loss_type, _loss_bprop)
# These two follow the loss, which has accepted their input.
_gradient_op = _op(ops.Custom, "AlignlossCtcLossGrad", _score_type)
_log_alpha_op = _op(ops.Custom, "AlignlossCtcLogAlpha", _score_type)
