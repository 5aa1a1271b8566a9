"""Our losses with the exact signatures and result types of the originals, for `install`.

On a device that we serve, no result comes from an original: they read outside their arrays on bad
labels. One is only shown a call that it is expected to refuse, with harmless labels, so that the
error is its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _align, _ctc, _monotonic, _rnnt
from .._autograd.internals import is_jit_tracing
from .._core import arguments
from .._core.devices import is_served
from .._core.errors import ArgumentError
from .._core.unevaluated import Unevaluated
from .announce import announce, announce_ctc, announce_transducer

Function = Callable[..., Any]
# Gives the original the user's call with other targets, and drops its result.
AskOriginal = Callable[[Tensor], None]

_REDUCTIONS = {1: "mean", 2: "sum"}
_HALF_TYPES = (torch.float16, torch.bfloat16)
_INTEGER_TYPES = (torch.int32, torch.int64)


def takes(stand_in: Function, given: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether the call fits the signature, and its scores and targets are tensors that we serve."""
    names, required = _PARAMETERS[stand_in]
    if keywords or not len(required) <= len(given) <= len(names):
        named = dict(zip(names, given)) | keywords
        if len(named) != len(given) + len(keywords) or not required <= named.keys() <= set(names):
            return False
        given = named[names[0]], named[names[1]]
    scores, targets = given[:2]
    return (
        isinstance(scores, Tensor)
        and isinstance(targets, Tensor)
        and is_served(scores)
        and is_served(targets)
        and (torch.compiler.is_dynamo_compiling() or not is_jit_tracing())
    )


def ctc_loss(
    ask_original: AskOriginal,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 0,  # Its schema says the mean, but its Python binding does this.
    zero_infinity: bool = False,
) -> Tensor:
    lengths = (input_lengths, target_lengths)
    is_traced = torch.compiler.is_compiling() or type(targets) is not Tensor
    is_unread = targets.is_cuda or any(isinstance(x, Tensor) and x.is_cuda for x in lengths)
    if not (
        log_probs.numel()
        and (log_probs.dtype not in _HALF_TYPES or torch.is_autocast_enabled(log_probs.device.type))
        and _are_ctc_lengths(*lengths)
        and (type(blank), type(reduction), type(zero_infinity)) == (int, int, bool)
        and blank >= 0
        # The core checks none of the integers if any is on a GPU.
        and (is_traced or not is_unread or _fits(log_probs, targets, *lengths, blank))
    ):
        ask_original(torch.zeros_like(targets))
    try:
        loss = _ctc.ctc_loss_with_blank_labels(
            log_probs,
            (targets, *lengths),
            blank,
            _REDUCTIONS.get(reduction, "none"),
            bool(zero_infinity),
            from_logits=False,
            # The compiler does not look inside `F.ctc_loss`, and would never learn `saved`'s size.
            recompute=is_traced,
        )
    except ArgumentError:
        if not is_traced and not _fits(log_probs, targets, *lengths, blank):
            ask_original(torch.zeros_like(targets))
        raise
    announce_ctc("PyTorch's CTC loss", log_probs)
    return loss


def rnnt_loss(
    ask_original: AskOriginal,
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    labels = (targets, logit_lengths, target_lengths)
    if not (
        _have_form(logits, labels, (4, 2, 1, 1))
        and logits.dtype in (torch.float32, torch.float16)
        and all(x.dtype == torch.int32 for x in labels)
        and targets.shape[1] == logits.shape[2] - 1
        and _are_longest((logit_lengths, logits.shape[1]), (target_lengths, targets.shape[1]))
    ):
        ask_original(torch.zeros_like(targets))
    options = {"blank": blank, "from_logits": fused_log_softmax, "clamp": max(clamp, 0.0)}
    options |= {"fastemit_lambda": 0.0, "delay_penalty": 0.0, "allow_blank_labels": True}
    loss = _rnnt.LOSS.compute(logits, labels, reduction, options)
    announce_transducer("torchaudio's RNN-T loss", logits)
    return loss if loss.dtype == logits.dtype else loss.to(logits.dtype)


def forced_align(
    ask_original: AskOriginal,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    lengths = [x for x in (input_lengths, target_lengths) if x is not None]
    if not (
        _have_form(log_probs, (targets, *lengths), (3, 2, 1, 1))
        and log_probs.dtype != torch.bfloat16
        and targets.dtype in _INTEGER_TYPES
        and len(log_probs) == 1
        and targets.numel()
        and blank >= 0
        and (input_lengths is None or input_lengths.tolist() == [log_probs.shape[1]])
        and (target_lengths is None or target_lengths.tolist() == [targets.shape[1]])
    ):
        ask_original(torch.full_like(targets, int(blank == 0)))
    labels = (targets, input_lengths, target_lengths)
    path, scores, unaligned = _align.best_paths(log_probs, labels, blank)
    if (
        unaligned
    ):  # Where masks are the cause, the original returns a path that is not the target's.
        raise RuntimeError(
            "forced_align: there are too few frames, or every alignment has probability 0"
        )
    if arguments.wants_gradient(log_probs):
        scores = log_probs.gather(2, path.long()[..., None])[..., 0]
    announce("torchaudio's forced_align", log_probs)
    return path, scores


def maximum_path_cython(_: AskOriginal, value: Tensor, mask: Tensor) -> Tensor:
    """The original sums in float32 whatever it is given, and returns their product's type."""
    path = _monotonic.maximum_path(value.float(), mask.expand_as(value))
    announce("monotonic_alignment_search's maximum_path", value)
    return path.to(torch.result_type(value, mask))


maximum_path_numpy = maximum_path_cython


def _parameters(stand_in: Function) -> tuple[list[str], set[str]]:
    """All their names, and the required ones."""
    _, *parameters = inspect.signature(stand_in).parameters.values()
    return [x.name for x in parameters], {x.name for x in parameters if x.default is x.empty}


_PARAMETERS = {x: _parameters(x) for x in (ctc_loss, rnnt_loss, forced_align, maximum_path_cython)}


def _are_ctc_lengths(first: Any, second: Any) -> bool:
    """Both are tensors of integers, or both sequences of them."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not (first.is_floating_point() or second.is_floating_point())
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return not any(isinstance(x, float) for x in (*first, *second))
    return False


def _fits(log_probs: Tensor, targets: Tensor, frames: Any, counts: Any, blank: int) -> bool:
    """What PyTorch checks before it computes, as far as that can be told on the host."""
    samples = log_probs.shape[1] if log_probs.dim() == 3 else 1
    frames, counts = arguments.as_lengths(frames), arguments.as_lengths(counts)
    if not (log_probs.dim() in (2, 3) and targets.dim() in (1, 2) and blank < log_probs.shape[-1]):
        return False
    if not len(frames) == len(counts) == samples:
        return False
    if samples > 2**30:  # Only we refuse that, and PyTorch would run out of memory.
        return True
    if frames.is_cpu and not 0 <= frames.min() <= frames.max() <= len(log_probs):
        return False
    if not counts.is_cpu:
        return True
    is_whole = targets.dim() != 1 or counts.sum() == len(targets)
    return bool(is_whole and 0 <= counts.min() <= counts.max() <= targets.shape[-1])


def _have_form(scores: Tensor, labels: tuple[Tensor, ...], dimensions: tuple[int, ...]) -> bool:
    return all(
        isinstance(x, Tensor)
        and x.dim() == count
        and (isinstance(x, Unevaluated) or x.is_contiguous())
        and x.device == scores.device
        for x, count in zip((scores, *labels), dimensions)
    )


def _are_longest(*pairs: tuple[Tensor, int]) -> bool:
    """torchaudio refuses extra padding. A GPU is not waited for to find that out."""
    return torch.compiler.is_compiling() or all(
        lengths.is_cuda or max(lengths.tolist(), default=-1) == size for lengths, size in pairs
    )
