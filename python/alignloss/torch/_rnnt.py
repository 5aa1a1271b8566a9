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
    """Replaces `torchaudio.functional.rnnt_loss`. `alignloss.rnnt_loss` has the equation.

    See Graves (2012), "Sequence Transduction with Recurrent Neural Networks".

    Args:
        logits: (N, T, U + 1, C).
        targets: Padded (N, U).
        logit_lengths: (N,) frames used by each sample.
        target_lengths: (N,) labels used by each sample.
        blank: The blank's class. Negative counts from the end.
        clamp: If positive, clips the gradient to this size.
        reduction: "none", "sum", or "mean" over the samples.
        fused_log_softmax: False if `logits` are log-probabilities already.
        fastemit_lambda: As in `alignloss.rnnt_loss`. It changes only the gradient.
        delay_penalty: As in `alignloss.rnnt_loss`.

    Returns:
        One number, or (N,) with no reduction. It is float32, or float64 for float64 scores.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(1, 2, 2, 2)  # (N, T, U + 1, C)
        >>> alignloss.torch.rnnt_loss(logits, torch.tensor([[0]]), [2], [1])
        tensor(1.3863)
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
    """Replaces `torchaudio.transforms.RNNTLoss`. See `rnnt_loss`.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(1, 2, 2, 2)  # (N, T, U + 1, C)
        >>> alignloss.torch.RNNTLoss(blank=0)(logits, torch.tensor([[1]]), [2], [1])
        tensor(1.3863)
    """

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
