"""`torch.nn.functional.ctc_loss` and `torch.nn.CTCLoss`."""

from typing import Any, Optional

import torch
from torch import Tensor

from .. import _binding
from .._numpy.hessian import ctc_hessian_product
from .._numpy.options import wildcard_options
from ._autograd.routes import Loss
from ._autograd.torchscript import traceable
from ._core import arguments
from ._core.arguments import GivenLabels, Lengths
from ._core.errors import ArgumentError
from ._core.problem import Problem, batch_major
from ._shared_inputs import shared_ctc_loss

LOSS = Loss(
    "ctc_loss",
    _binding.CTC,
    "int blank, bool from_logits, bool zero_infinity, str backend, int? wildcard=None, "
    "float wildcard_log_prob=0.0, bool allow_blank_labels=False",
    scores=("log_probs", "(T, N, C) or (T, C)"),
    mean_per_label=True,
    hessian=lambda *arrays, zero_infinity, backend, **options: ctc_hessian_product(
        *arrays, **options
    ),
)


@traceable
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    backend: str = "native",
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
    input_indices: Lengths | None = None,
) -> Tensor:
    """Replaces `torch.nn.functional.ctc_loss`. `alignloss.ctc_loss` has the equation.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        log_probs: (T, N, C), or (T, C) for one sample.
        targets: Padded (N, L), or the targets end to end.
        input_lengths: (N,) frames used by each sample.
        target_lengths: (N,) labels used by each sample.
        reduction: "none", "sum", or "mean", which first divides each loss by its target's length.
        zero_infinity: A sample with no alignment costs 0, not `inf`.
        from_logits: Applies log-softmax inside the loss, which is faster than doing it first.
        backend: On CUDA, "cudnn" uses cuDNN for the batches that it can take.
        wildcard: An integer of C or more that targets may hold. It is a label that matches any
            frame, with the log-probability `wildcard_log_prob`.
        input_indices: (M,) names each target's sample, so that many targets can share one. There
            are then M targets, target lengths and losses, and still N input lengths.

    Returns:
        One number, or (N,) with no reduction. It is float32, or float64 for float64 scores.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(3, 1, 2)  # (T, N, C)
        >>> alignloss.torch.ctc_loss(logits, torch.tensor([[1]]), [3], [1], from_logits=True)
        tensor(0.2877)
    """
    options = {
        "blank": blank,
        "from_logits": from_logits,
        "zero_infinity": zero_infinity,
        "backend": backend,
    }
    if wildcard is not None:
        options |= wildcard_options(wildcard, wildcard_log_prob, ArgumentError)
    labels = (targets, input_lengths, target_lengths)
    if input_indices is not None:
        return shared_ctc_loss(LOSS.batched(log_probs), labels, input_indices, reduction, options)
    return LOSS.compute(log_probs, labels, reduction, options)


def ctc_loss_with_blank_labels(
    scores: Tensor,
    labels: GivenLabels,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    *,
    from_logits: bool,
    recompute: bool = False,
) -> Tensor:
    """For the drop-ins whose original lets a label be the blank. The first gets a warning."""
    options: dict[str, Any] = {
        "blank": blank,
        "from_logits": from_logits,
        "zero_infinity": zero_infinity,
    }
    options |= {"backend": "native", "allow_blank_labels": True}
    return LOSS.compute(scores, labels, reduction, options, recompute)


def ctc_backend(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    *,
    from_logits: bool = False,
    backend: str = "cudnn",
) -> tuple[str, str]:
    """The backend that `ctc_loss` trains with on these arguments, and the reason in words.

    They have the shapes of the loss's. It takes no `reduction`, `zero_infinity` or `wildcard`.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(3, 1, 2)  # (T, N, C)
        >>> alignloss.torch.ctc_backend(logits, torch.tensor([[1]]), [3], [1], from_logits=True)
        ('native', 'the scores are on the CPU')
    """
    scores, labels = LOSS.batched(log_probs), (targets, input_lengths, target_lengths)
    arguments.check_labels(labels, batch_major(scores.shape), scores.is_cuda)
    options: dict[str, Any] = {"blank": blank, "from_logits": from_logits, "backend": backend}
    return Problem(
        _binding.CTC, scores, arguments.as_own_tensors(labels), **options
    ).choose_backend()


class CTCLoss(torch.nn.Module):
    """Replaces `torch.nn.CTCLoss`. See `ctc_loss`.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(3, 1, 2)  # (T, N, C)
        >>> alignloss.torch.CTCLoss()(logits.log_softmax(-1), torch.tensor([[1]]), [3], [1])
        tensor(0.2877)
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
        backend: str = "native",
        wildcard: int | None = None,
        wildcard_log_prob: float = -0.7,
    ) -> None:
        super().__init__()
        arguments.check_reduction(reduction)
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        self.from_logits = from_logits
        self.backend = backend
        self.wildcard = wildcard
        self.wildcard_log_prob = float(wildcard_log_prob)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles lack the wildcard."""
        defaults = {"wildcard": None, "wildcard_log_prob": -0.7}
        super().__setstate__(defaults | state)

    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        # PyTorch 2.4's torch.fx cannot pickle an annotation with `|`.
        input_indices: Optional[Lengths] = None,  # noqa: UP045
    ) -> Tensor:
        return ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            from_logits=self.from_logits,
            backend=self.backend,
            wildcard=self.wildcard,
            wildcard_log_prob=self.wildcard_log_prob,
            input_indices=input_indices,
        )
