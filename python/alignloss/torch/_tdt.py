"""The token-and-duration transducer's loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _binding
from .._numpy.options import as_durations
from ._autograd.routes import Loss
from ._autograd.torchscript import traceable
from ._core import arguments
from ._core.arguments import Lengths
from ._core.errors import ArgumentError

LOSS = Loss(
    "tdt_loss",
    _binding.TDT,
    "int blank, int[] durations, float sigma, float fastemit_lambda=0.0, float delay_penalty=0.0",
    scores=("logits", "(N, T, U + 1, C + D)"),
)


@traceable
def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    durations: Sequence[int],
    blank: int = -1,
    sigma: float = 0.0,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """The TDT loss of Xu et al. (2023). It is float32, or float64 for float64.

    The targets, the lengths and the result are as in `rnnt_loss`.

    Args:
        logits: (N, T, U + 1, C + D): the C tokens, blank included, then one for each duration.
        durations: The D ascending numbers of frames that a step may move on by.
        blank: Counts among the tokens, so -1 is the last of them.
        sigma: Subtracted from every step's log-probability, which favours long ones.
        reduction: "none", "sum", or "mean" over the samples.
        fastemit_lambda: As in `rnnt_loss`. It leaves the durations' gradient alone.
        delay_penalty: As in `rnnt_loss`.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits, targets = torch.zeros(1, 3, 2, 4 + 3), torch.tensor([[0]])
        >>> alignloss.torch.tdt_loss(logits, targets, [3], [1], durations=[0, 1, 2], sigma=0.05)
        tensor(4.1557)
    """
    options = {
        "blank": blank,
        "durations": as_durations(durations, ArgumentError),
        "sigma": sigma,
        "fastemit_lambda": fastemit_lambda,
        "delay_penalty": delay_penalty,
    }
    return LOSS.compute(logits, (targets, logit_lengths, target_lengths), reduction, options)


class TDTLoss(torch.nn.Module):
    """`tdt_loss` as a module.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits, targets = torch.zeros(1, 3, 2, 4 + 3), torch.tensor([[0]])
        >>> alignloss.torch.TDTLoss([0, 1, 2], sigma=0.05)(logits, targets, [3], [1])
        tensor(4.1557)
    """

    def __init__(
        self,
        durations: Sequence[int],
        blank: int = -1,
        sigma: float = 0.0,
        reduction: str = "mean",
        *,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__()
        arguments.check_reduction(reduction)
        self.durations = as_durations(durations, ArgumentError)
        self.blank = blank
        self.sigma = float(sigma)
        self.reduction = reduction
        self.fastemit_lambda = float(fastemit_lambda)
        self.delay_penalty = float(delay_penalty)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles lack the streaming options."""
        super().__setstate__({"fastemit_lambda": 0.0, "delay_penalty": 0.0} | state)

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return tdt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            durations=self.durations,
            blank=self.blank,
            sigma=self.sigma,
            reduction=self.reduction,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
        )
