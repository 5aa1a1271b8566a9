"""What `fuse` costs where it has nothing to gain: on a tiny step, and in a decoder."""

from __future__ import annotations

import copy
import functools

import torch
from torch import Tensor

import alignloss.torch
from results import Results
from timing import best_milliseconds

TARGETS, LENGTHS = torch.tensor([[1, 2, 3]]), ([12], [3])


class Joiner(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.output = torch.nn.Linear(8, 11)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.output(torch.tanh(encoded[:, :, None] + predicted[:, None]))
        return logits


def transducer_step(joiner: torch.nn.Module) -> None:
    sides = [torch.ones(1, length, 8, requires_grad=True) for length in (12, 4)]
    alignloss.torch.rnnt_loss(joiner(*sides), TARGETS, *LENGTHS).backward()


def ctc_step(head: torch.nn.Module) -> None:
    log_probs = head(torch.ones(12, 1, 8, requires_grad=True)).log_softmax(-1)
    alignloss.torch.ctc_loss(log_probs, TARGETS, *LENGTHS).backward()


@torch.no_grad()
def decoder_call(head: torch.nn.Module) -> None:
    head(torch.ones(1, 1, 512)).argmax(-1)


def main() -> None:
    results = Results("fuse-cost")
    for step, module in (
        (transducer_step, Joiner()),
        (ctc_step, torch.nn.Linear(8, 11)),
        (decoder_call, torch.nn.Linear(512, 5000).eval()),
    ):
        modules = {"unfused_ms": module, "fused_ms": alignloss.torch.fuse(copy.deepcopy(module))}
        steps = {name: functools.partial(step, x) for name, x in modules.items()}
        results.add(case=step.__name__, **best_milliseconds(steps, 1))


if __name__ == "__main__":
    main()
