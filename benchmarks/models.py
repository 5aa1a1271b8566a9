"""Inputs for a whole training step, and each way to take that step."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import alignloss.torch
from alignloss.torch import k2

Loss = Callable[[], Tensor]
FUSED, PRUNED = "`linear_rnnt_loss`", "Pruned recipe"
WEIGHTED = "`linear_rnnt_loss`, weighted"  # As a toolkit calls it, for each sample's loss.


@dataclasses.dataclass(frozen=True)
class Size:
    samples: int
    frames: int
    labels: int
    width: int
    classes: int
    activation: str = "tanh"
    dropout: float = 0.0
    shortest: float = 0.4  # Both lengths fall evenly from all to this share.
    fewest_labels: float | None = None  # Another share for the targets.

    def __str__(self) -> str:
        sizes = "N={}, T={}, U={}, H={}, C={}".format(*dataclasses.astuple(self))
        return f"{sizes}, {self.activation}" + f", dropout {self.dropout}" * bool(self.dropout)


@dataclasses.dataclass(frozen=True)
class Model:
    """The blank is class 0. The first loss is the peer, if installed, and ours are last."""

    inputs: tuple[Tensor, ...]
    losses: dict[str, Loss]
    exact: str | None  # The loss that the others' gradients are checked against.
    logit_bytes: int
    nodes: int = 0  # Of a transducer, without padding.


def transducer_inputs(size: Size, is_sharp: bool) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    weight, bias, labels = _layer_and_labels(size)
    encoded, predicted = (
        torch.randn(size.samples, rows, size.width) / 2 for rows in (size.frames, size.labels + 1)
    )
    if is_sharp:
        _sharpen(encoded, predicted, weight, bias, labels, size.activation)
    return (encoded, predicted, weight, bias), labels


def transducer(size: Size, is_sharp: bool, device: torch.device) -> Model:
    tensors, labels = transducer_inputs(size, is_sharp)
    inputs = tuple(x.to(device).requires_grad_() for x in tensors)
    return joined(inputs, [x.to(device) for x in labels], size.activation, size.dropout)


def joined(
    inputs: tuple[Tensor, ...], labels: list[Tensor], activation: str, dropout: float
) -> Model:
    encoded, predicted, weight, bias = inputs
    targets, frames, counts = labels
    options: dict[str, Any] = {"blank": 0, "reduction": "sum"}

    def join(left: Tensor, right: Tensor) -> Tensor:
        return F.linear(F.dropout(getattr(F, activation)(left + right), dropout), weight, bias)

    def whole(function: Callable[..., Tensor]) -> Loss:
        return lambda: function(join(encoded[:, :, None], predicted[:, None]), *labels, **options)

    boundary = torch.stack([0 * counts, 0 * frames, counts, frames], 1).long()

    def pruned() -> Tensor:
        """icefall's recipe. Its two extra layers share the joiner's weight, at the same cost."""
        # The sharp model's two clock units are far larger than real ones.
        lm, am = (F.linear(x.clamp(-4, 4), weight, bias) for x in (predicted, encoded))
        simple, arcs = k2.rnnt_loss_smoothed(
            lm, am, targets.long(), 0, 0.25, 0.0, boundary, reduction="sum", return_grad=True
        )
        ranges = k2.get_rnnt_prune_ranges(arcs[0], arcs[1], boundary, 5)
        logits = join(*k2.do_rnnt_pruning(encoded, predicted, ranges))
        loss = k2.rnnt_loss_pruned(logits, targets.long(), ranges, 0, boundary, reduction="sum")
        return torch.add(loss, simple, alpha=0.5)

    losses, unfused = {}, "Joiner + `rnnt_loss`"
    if importlib.util.find_spec("torchaudio"):
        peer = importlib.import_module("torchaudio.functional")
        losses["Joiner + torchaudio"] = whole(peer.rnnt_loss)
    losses |= {
        unfused: whole(alignloss.torch.rnnt_loss),
        "`joint_rnnt_loss`": lambda: alignloss.torch.joint_rnnt_loss(
            join, encoded, predicted, targets, frames, counts, **options
        ),
        PRUNED: pruned,
        **fused(inputs, labels, activation=activation, dropout=dropout, blank=0),
    }
    rows = encoded.shape[:2].numel() * predicted.shape[1]
    nodes = int((frames * (counts + 1)).sum())
    return Model(inputs, losses, None if dropout else unfused, rows * len(weight) * 4, nodes)


def fused(inputs: Sequence[Tensor], labels: Sequence[Tensor], **options: Any) -> dict[str, Loss]:
    loss = functools.partial(alignloss.torch.linear_rnnt_loss, *inputs, *labels, **options)
    return {
        FUSED: lambda: loss(reduction="sum"),
        WEIGHTED: lambda: (loss(reduction="none") / labels[2].clamp(min=1)).mean(),
    }


def ctc(size: Size, device: torch.device) -> Model:
    weight, bias, (targets, frames, counts) = _layer_and_labels(size)
    hidden = torch.randn(size.frames, size.samples, size.width)
    hidden, weight, bias = (x.to(device).requires_grad_() for x in (hidden, weight, bias))
    labels = (targets.long().to(device), frames, counts)
    unfused = "Linear + `ctc_loss`"
    losses = {
        "Linear + PyTorch": lambda: F.ctc_loss(
            F.linear(hidden, weight, bias).log_softmax(-1), *labels
        ),
        unfused: lambda: alignloss.torch.ctc_loss(
            F.linear(hidden, weight, bias), *labels, from_logits=True
        ),
        "`linear_ctc_loss`": lambda: alignloss.torch.linear_ctc_loss(hidden, weight, bias, *labels),
    }
    logit_bytes = size.frames * size.samples * size.classes * 4
    return Model((hidden, weight, bias), losses, unfused, logit_bytes)


def _layer_and_labels(size: Size) -> tuple[Tensor, Tensor, list[Tensor]]:
    torch.manual_seed(0)
    layer = torch.nn.Linear(size.width, size.classes).requires_grad_(False)
    shares = (size.shortest, size.fewest_labels or size.shortest)
    targets = torch.randint(1, size.classes, (size.samples, size.labels), dtype=torch.int32)
    lengths = [
        (torch.linspace(1, share, size.samples) * most).round().int()
        for share, most in zip(shares, (size.frames, size.labels))
    ]
    return layer.weight.data, layer.bias.data, [targets, *lengths]


def _sharpen(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: list[Tensor],
    activation: str,
) -> None:
    """Makes the joiner give each label about 98%, at a random frame, as training would.

    The predictor points at its next label's weights. Two units compare the frame with that label's,
    and put the blank 6 above the label before it, and 6 below from then on.
    """
    targets, frames, counts = labels
    predicted[:, :-1] += weight[targets].sign()
    weight[0] = weight[:, :2] = 0
    hidden = getattr(F, activation)(encoded[:, :1] + predicted[:, :-1])
    bias[0] = level = math.log(len(weight)) + 4
    weight *= level / (hidden * weight[targets]).sum(-1).mean()
    for n, (length, count) in enumerate(zip(frames.tolist(), counts.tolist())):
        due = torch.full((predicted.shape[1], 1), length)
        due[:count, 0] = torch.randperm(length)[:count].sort().values
        predicted[n, :, :2] = 8 * due - torch.tensor([4, 5])
    encoded[:, :, :2] = -8 * torch.arange(encoded.shape[1])[:, None]
    if activation == "tanh":
        weight[0, :2] = 3
    else:  # ReLUs, whose difference is a step.
        weight[0, :2] = torch.tensor([12, -12])
        bias[0] -= 6
