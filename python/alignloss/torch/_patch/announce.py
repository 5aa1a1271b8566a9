"""The line that `alignloss run` gives each loss that we have taken over on PyTorch."""

from __future__ import annotations

import collections
import sys
import traceback

import torch
from torch import Tensor

from ... import _report
from .._autograd.internals import constant_while_compiling
from .._fused.deferred import take_outcome

# Toolkits whose CTC models read their logits at every training step, and what for.
_READERS = {
    "nemo": "NeMo decodes them",
    "funasr": "FunASR reads their gradient",
    "espnet2.asr.ctc": "ESPnet's builtin2 reads their gradient",  # Its other type is fused.
}
_NODES_TO_THE_WEIGHT = 40  # A cast, a view or a log-softmax is one each.

_said_of_plain_ctc: dict[int, tuple[str, bool]] = {}  # By the number of classes.


def announce_ctc(loss: str, scores: Tensor) -> None:
    """Right after the loss. The classes are the last axis of `scores`."""
    if _report.IS_ON:
        _announce(loss, scores, of_head=True)


def announce_transducer(loss: str, scores: Tensor) -> None:
    if _report.IS_ON:
        _announce(loss, scores, of_head=False)


def announce(what: str, scores: Tensor, detail: str = "") -> None:
    """For a search, or a loss that has no layer to fuse."""
    if _report.IS_ON:
        _say(what, scores.device.type, detail, True)


def _announce(loss: str, scores: Tensor, of_head: bool) -> None:
    is_training = torch.is_grad_enabled() and scores.requires_grad
    if torch.compiler.is_compiling():
        detail = "It is compiled, so its layer is not fused. To fuse that, leave both uncompiled."
        _say(loss, scores.device.type, detail, is_training, not of_head)
        return
    if not of_head and 1 in scores.shape[1:3]:  # A batch of empty targets is not worth fusing.
        is_training = False
    if outcome := take_outcome(of_head):
        state = f"not fused, as {outcome.obstacle}" if outcome.obstacle else "fused"
        detail, is_lost = f"Its layer, in {outcome.owner}, is {state}.", outcome.is_lost
    elif not is_training:
        detail, is_lost = "", False
    elif of_head:
        classes = scores.shape[-1]
        if classes not in _said_of_plain_ctc:
            _said_of_plain_ctc[classes] = _about_a_plain_head(scores)
        detail, is_lost = _said_of_plain_ctc[classes]
    else:
        detail = "Its layer is not fused. Pass the model's joiner to alignloss.torch.fuse."
        is_lost = True
    _say(loss, scores.device.type, detail, is_training, is_lost)


@constant_while_compiling
def _say(what: str, device: str, detail: str, is_training: bool, is_lost: bool = False) -> bool:
    _report.took_over(what, device, detail, is_training=is_training, is_lost=is_lost)
    return True


def _about_a_plain_head(scores: Tensor) -> tuple[str, bool]:
    """What to say of a CTC head that no one has fused, and whether that loses anything."""
    classes, inputs = scores.shape[-1], _inputs_of_the_head(scores)
    start, advice = "Its layer is not fused", "pass it to alignloss.torch.fuse"
    if inputs and classes <= inputs:
        return (
            f"{start}, which would gain nothing with {classes} classes for {inputs} inputs.",
            False,
        )
    frames = traceback.walk_stack(sys._getframe())
    callers = {frame.f_globals.get("__name__", "") for frame, _ in frames}
    callers |= {name.partition(".")[0] for name in callers}
    if readers := sorted(callers & _READERS.keys()):
        return f"{start}, and needs its logits, as {_READERS[readers[0]]} at each step.", False
    if inputs:
        return f"{start}. It has {classes} classes for {inputs} inputs, so {advice}.", True
    return f"{start}. If it has more classes than inputs, {advice}.", False


def _inputs_of_the_head(scores: Tensor) -> int | None:
    """From the nearest weight in the graph that has a row for each class."""
    waiting = collections.deque([scores.grad_fn])
    for _ in range(_NODES_TO_THE_WEIGHT):
        if not waiting or (node := waiting.popleft()) is None:
            break
        weight = getattr(node, "variable", None)
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.dim() > 1
        if weight is not None and is_matrix and len(weight) == scores.shape[-1]:
            return int(weight.shape[1:].numel())
        waiting.extend(parent for parent, _ in node.next_functions if parent)
    return None
