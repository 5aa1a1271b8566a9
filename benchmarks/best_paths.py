"""Times each best path beside what people use for it today."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import alignloss.torch
import librivox
from batches import SHAPES, make_batch
from results import Results
from timing import best_milliseconds

Steps = tuple[Callable[[], Any], Callable[[], Any]]


def forced_align(shape: str) -> Steps:
    peer = importlib.import_module("torchaudio.functional").forced_align
    batch = make_batch(SHAPES[shape], "plain")
    log_probs = torch.tensor(batch.logits).transpose(0, 1).log_softmax(-1).contiguous()
    targets = torch.tensor(batch.targets)

    def one_by_one() -> Tensor:
        return torch.cat([peer(x[None], y[None])[1] for x, y in zip(log_probs, targets)])

    def ours() -> Tensor:
        return alignloss.torch.forced_align(log_probs, targets)[1]

    assert (ours().double().sum(1) >= one_by_one().double().sum(1) - 1e-9).all()
    return ours, one_by_one


def maximum_path() -> Steps:
    value = torch.randn(16, 256, 1024)
    peer = importlib.import_module("monotonic_alignment_search").maximum_path
    ours, theirs = (
        functools.partial(search, value, torch.ones_like(value))
        for search in (alignloss.torch.maximum_path, peer)
    )
    assert torch.equal(ours(), theirs())
    return ours, theirs


def rnnt_align() -> Steps:
    model, encoded, predicted, labels = librivox.parakeet_sides()

    def align(prepare: Callable[[Any], Any]) -> Tensor:
        logits = prepare(model.joint)(predicted[:, None], encoded[:, :, None])
        start: Tensor = alignloss.torch.rnnt_align(
            logits, *labels, durations=model.config.durations
        ).start
        return start

    fused, plain = (
        functools.partial(align, x) for x in (alignloss.torch.fuse, alignloss.torch.unfuse)
    )
    assert torch.equal(fused(), plain())
    return fused, plain


CASES: list[tuple[str, str, str, Callable[[], Steps]]] = [
    *(
        ("`forced_align`", x, "torchaudio, a sample at a time", functools.partial(forced_align, x))
        for x in ("asr-chars", "long")
    ),
    ("`maximum_path`", "N=16, L=256, T=1,024", "monotonic-alignment-search", maximum_path),
    ("`rnnt_align`, fused", "Parakeet's joiner", "The same, not fused", rnnt_align),
]


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    results = Results("best-paths")
    for function, given, peer, make in CASES:
        ms, peer_ms = best_milliseconds(dict(zip(("ours", "peer"), make())), 2).values()
        results.add(
            function=function,
            input=given,
            ms=ms,
            peer=peer,
            peer_ms=peer_ms,
            times_faster=peer_ms / ms,
        )


if __name__ == "__main__":
    main()
