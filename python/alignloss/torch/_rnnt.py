"""`torchaudio.functional.rnnt_loss` and `torchaudio.transforms.RNNTLoss`."""

import torch
from torch import Tensor

from .. import _binding
from ._autograd.routes import Loss
from ._autograd.torchscript import traceable
from ._core import arguments
from ._core.arguments import Lengths

LOSS = Loss(
    "rnnt_loss",
    _binding.RNNT,
    "int blank, bool from_logits, float clamp, float fastemit_lambda, float delay_penalty, "
    "bool allow_blank_labels=False",
)


@traceable
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """Replaces `torchaudio.functional.rnnt_loss`. The loss is float32, or float64 for float64.

    The keyword-only options are those of `alignloss.rnnt_loss`. FastEmit changes only the gradient.
    """
    options = {
        "blank": blank,
        "from_logits": fused_log_softmax,
        "clamp": max(clamp, 0.0),
        "fastemit_lambda": fastemit_lambda,
        "delay_penalty": delay_penalty,
    }
    return LOSS.compute(logits, (targets, logit_lengths, target_lengths), reduction, options)


class RNNTLoss(torch.nn.Module):
    """Replaces `torchaudio.transforms.RNNTLoss`. See `rnnt_loss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__()
        arguments.check_reduction(reduction)
        self.blank = blank
        self.clamp = clamp
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax
        self.fastemit_lambda = fastemit_lambda
        self.delay_penalty = delay_penalty

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            float(self.clamp),
            self.reduction,
            self.fused_log_softmax,
            fastemit_lambda=float(self.fastemit_lambda),
            delay_penalty=float(self.delay_penalty),
        )
