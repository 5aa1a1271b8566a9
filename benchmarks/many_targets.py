"""Many CTC targets for one input: hypotheses with their gradient, and a list of words."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from alignloss.torch import ctc_loss
from results import Results
from timing import best_milliseconds

Steps = dict[str, Callable[[], object]]


def hypotheses(utterances: int = 8, each: int = 8, frames: int = 250, labels: int = 40) -> Steps:
    """Each hypothesis has a weight of its own, as in minimum-error training."""
    logits = torch.randn(frames, utterances, 5000, requires_grad=True)
    indices = torch.arange(utterances).repeat_interleave(each)
    targets, weights = torch.randint(1, 5000, (len(indices), labels)), torch.randn(len(indices))
    lengths, counts = torch.full((utterances,), frames), torch.full(indices.shape, labels)
    copied = (targets, lengths[indices], counts, 0, "none")

    def step(loss: Callable[[], Tensor]) -> None:
        torch.autograd.grad(loss(), logits, weights)

    losses = {
        "pytorch_ms": lambda: F.ctc_loss(logits.log_softmax(2).index_select(1, indices), *copied),
        "copies_ms": lambda: ctc_loss(logits.index_select(1, indices), *copied, from_logits=True),
        "shared_ms": lambda: ctc_loss(
            logits, targets, lengths, counts, 0, "none", from_logits=True, input_indices=indices
        ),
    }
    return {name: functools.partial(step, loss) for name, loss in losses.items()}


def words(frames: int, classes: int, count: int = 1000) -> Steps:
    logits, targets = torch.randn(frames, 1, classes), torch.randint(1, classes, (count, 8))
    log_probs, counts = logits.log_softmax(2), torch.randint(3, 9, (count,))
    expanded = (targets, torch.full((count,), frames), counts, 0, "none")
    shared = functools.partial(
        ctc_loss,
        targets=targets,
        input_lengths=[frames],
        target_lengths=counts,
        reduction="none",
        input_indices=torch.zeros_like(counts),
    )
    return {
        "pytorch_ms": lambda: F.ctc_loss(logits.log_softmax(2).expand(-1, count, -1), *expanded),
        "log_probs_ms": lambda: shared(log_probs),
        "logits_ms": lambda: shared(logits, from_logits=True),
        "expanded_ms": lambda: ctc_loss(logits.expand(-1, count, -1), *expanded, from_logits=True),
    }


def main() -> None:
    torch.manual_seed(0)
    results = Results("many-targets")
    results.add(case="8 hypotheses of 8 utterances", **best_milliseconds(hypotheses(), 1))
    for frames, classes in ((100, 5000), (32, 80)):
        times = best_milliseconds(words(frames, classes), 1)
        results.add(case=f"1,000 words, {frames} frames, {classes} classes", **times)


if __name__ == "__main__":
    main()
