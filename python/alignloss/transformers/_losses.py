"""Our losses under the signatures of transformers' table of losses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _known_code
from .. import torch as ours
from ..torch._core.devices import is_served
from ..torch._ctc import ctc_loss_with_blank_labels
from ..torch._patch.announce import announce_ctc, announce_transducer

Loss = Callable[..., Tensor]

_IGNORED = -100
# For each entry of the table, the functions that we stand in for, and their digests so far.
_KNOWN_CODE = {
    "ForCTC": (["ForCTCLoss"], ["df399f81"]),
    "ParakeetForRNNT": (["ParakeetForRNNTLoss", "rnnt_loss"], ["03bf851a", "bf75690b", "190e1971"]),
    "ParakeetForTDT": (["ParakeetForTDTLoss", "tdt_loss"], ["4e2412d0", "267d5c30"]),
}


def is_known(name: str, stock: Loss) -> bool:
    functions, digests = _KNOWN_CODE[name]
    try:
        return _known_code.digest(inspect.getfile(stock), functions) in digests
    except (TypeError, _known_code.UnknownCode):  # A user may have put any callable there.
        return False


def on_our_devices(loss: Loss, stock: Loss) -> Loss:
    @functools.wraps(loss)
    def choose(*arguments: Any, **keywords: Any) -> Tensor:
        name = "logits" if "logits" in keywords else "token_logits"
        logits = arguments[0] if arguments else keywords[name]
        return (loss if is_served(logits) else stock)(*arguments, **keywords)

    return choose


def ctc_of_kept_labels(
    logits: Tensor,
    labels: Tensor,
    is_kept: Tensor,
    logit_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    # Unlike `masked_select`, sorting keeps the shape, so a GPU is not waited for. Before 2.6,
    # PyTorch cannot sort bools there.
    targets = labels.gather(-1, is_kept.int().argsort(dim=-1, descending=True, stable=True))
    arguments = ((targets, logit_lengths, is_kept.sum(-1)), blank, reduction, zero_infinity)
    loss = ctc_loss_with_blank_labels(logits.transpose(0, 1), *arguments, from_logits=True)
    announce_ctc("transformers' CTC loss", logits)
    return loss.float()


def ctc(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = _IGNORED,
    **_: Any,
) -> Tensor:
    is_kept = (labels != ignore_index) & (labels != blank_token_id)
    options = (blank_token_id, reduction, zero_infinity)
    return ctc_of_kept_labels(logits, labels, is_kept, logit_lengths, *options)


def rnnt(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **_: Any,
) -> Tensor:
    loss = functools.partial(ours.rnnt_loss, blank=blank_token_id)
    return _transducer("RNN-T", loss, logits, labels, logit_lengths, label_lengths, reduction)


def nemotron(config: Any, logits: Tensor, labels: Tensor, encoder_outputs: Any, **_: Any) -> Tensor:
    """These models give no lengths. Before a target's end, the padding's class is a token."""
    frames = torch.full(labels.shape[:1], logits.shape[1])
    if encoder_outputs.attention_mask is not None:
        frames = encoder_outputs.attention_mask.sum(-1)
    is_label = (labels != config.pad_token_id) & (labels != config.blank_token_id) & (labels >= 0)
    return rnnt(
        logits, labels, frames, (is_label.flip(-1).cumsum(-1) > 0).sum(-1), config.blank_token_id
    )


def tdt(
    token_logits: Tensor,
    duration_logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **_: Any,
) -> Tensor:
    # These are slices of one tensor, but its `_base` would go round hooks. If fused, this is free.
    logits = torch.cat([token_logits, duration_logits], -1)
    loss = functools.partial(ours.tdt_loss, durations=durations, blank=blank_token_id, sigma=sigma)
    return _transducer("TDT", loss, logits, labels, logit_lengths, label_lengths, reduction)


def _transducer(
    name: str,
    loss_of: Loss,
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    reduction: str,
) -> Tensor:
    # The models count -100 as a label, on which their own losses fail.
    label_lengths = label_lengths.minimum((labels != _IGNORED).sum(-1).to(label_lengths.device))
    loss = loss_of(logits, labels, logit_lengths, label_lengths, reduction="none").float()
    announce_transducer(f"transformers' {name} loss", logits)
    # An empty target counts as one label, where the original divides by zero.
    if reduction == "mean_volume":
        return loss.sum() / label_lengths.to(loss.device).sum().clamp(min=1)
    if reduction == "mean":
        return (loss / label_lengths.to(loss.device).clamp(min=1)).mean()
    if reduction == "mean_batch":
        return loss.mean()
    if reduction in ("sum", "none"):
        return loss.sum() if reduction == "sum" else loss
    raise ValueError(
        f"reduction is {reduction!r}, but must be 'mean_volume', 'mean_batch', 'mean', 'sum' "
        "or 'none'"
    )


BY_NAME: dict[str, Loss] = {"ForCTC": ctc, "ParakeetForRNNT": rnnt, "ParakeetForTDT": tdt}
