"""Times the TDT loss and its gradient beside transformers' own, at Parakeet's size."""

from __future__ import annotations

import argparse

import torch
from transformers.loss.loss_tdt import tdt_loss as transformers_loss

import alignloss.torch
from results import Results
from timing import best_milliseconds

SAMPLES, FRAMES, LABELS, TOKENS = 4, 200, 40, 1025
DURATIONS, SIGMA = [0, 1, 2, 3, 4], 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="spent timing each side")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    logits = torch.randn(SAMPLES, FRAMES, LABELS + 1, TOKENS + len(DURATIONS), requires_grad=True)
    targets = torch.randint(TOKENS - 1, (SAMPLES, LABELS))
    labels = (targets, torch.full((SAMPLES,), FRAMES), torch.full((SAMPLES,), LABELS))

    def ours() -> tuple[torch.Tensor, ...]:
        loss = alignloss.torch.tdt_loss(
            logits, *labels, durations=DURATIONS, sigma=SIGMA, reduction="sum"
        )
        return loss, *torch.autograd.grad(loss, logits)

    def theirs() -> tuple[torch.Tensor, ...]:
        parts = logits[..., :TOKENS], logits[..., TOKENS:]  # As Parakeet passes them.
        loss = transformers_loss(*parts, *labels, TOKENS - 1, DURATIONS, SIGMA, "sum")
        return loss, *torch.autograd.grad(loss, logits)

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-3)
    ms, peer_ms = best_milliseconds({"ours": ours, "peer": theirs}, options.seconds).values()
    Results("tdt").add(ms=ms, peer_ms=peer_ms, times_faster=peer_ms / ms)


if __name__ == "__main__":
    main()
