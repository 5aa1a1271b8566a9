"""Times the same calls in several builds, such as two compilers', against the first of them.

    python benchmarks/builds.py FIRST.whl SECOND.whl ...

One process can hold only one build, so each has a worker, and the workers take turns.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from results import Results
from timing import best_milliseconds

ROUNDS, SECONDS = 6, 0.1
Call = tuple[str, Callable[[], object]]


def calls() -> Iterator[Call]:
    import numpy as np
    import torch

    import alignloss
    import alignloss.torch
    import models
    from batches import LARGE_SHAPES, SHAPES, make_batch

    def loss(shape: str, variant: str, name: str = "", **options: Any) -> Call:
        batch = make_batch(SHAPES[shape], variant)
        function = getattr(alignloss, name or f"{batch.kind}_loss_and_grad")
        targets = batch.targets.clip(max=batch.logits.shape[-1] - 6)  # TDT has 5 classes fewer.
        arguments = (batch.logits, targets, batch.input_lengths, batch.target_lengths)
        return f"{function.__name__}, {shape}, {variant}", lambda: function(*arguments, **options)

    def through_autograd(shape: str) -> Call:
        batch = make_batch(SHAPES[shape], "plain")
        arrays = (batch.logits, batch.targets, batch.input_lengths, batch.target_lengths)
        scores, targets, frames, counts = map(torch.from_numpy, arrays)
        labels = (targets, frames, counts)
        ctc_loss = functools.partial(alignloss.torch.ctc_loss, scores.requires_grad_(), *labels)
        return f"PyTorch, {shape}", lambda: torch.autograd.grad(ctc_loss(), scores)

    def fused(activation: str, is_sharp: bool) -> Call:
        size = models.Size(2, 200, 50, 512, 1024, activation)
        model = models.transducer(size, is_sharp, torch.device("cpu"))
        name = f"linear_rnnt_loss, {activation}{', sharp' * is_sharp}"
        return name, lambda: torch.autograd.grad(model.losses[models.FUSED](), model.inputs)

    yield from (loss(shape, "plain") for shape in (*LARGE_SHAPES, "word-1", "word-16"))
    yield from (loss(shape, x) for shape in ("bpe", "rnnt-bpe") for x in ("peaked", "float16"))
    yield loss("rnnt-chars", "plain", "tdt_loss_and_grad", durations=range(5))
    yield from (loss("long", "plain", "ctc_align"), loss("rnnt-chars", "plain", "rnnt_align"))
    scores = np.random.default_rng(0).standard_normal((16, 150, 800), np.float32)
    yield "maximum_path", functools.partial(alignloss.maximum_path, scores, np.ones_like(scores))
    scorer = alignloss.CTCPrefixScorer(make_batch(SHAPES["warp-5k"], "single").logits[:, 0] - 9)
    advance = functools.partial(scorer.advance, scorer.start(), [0] * 10, np.arange(1, 11))
    yield "prefix advance", advance
    yield "prefix score", functools.partial(scorer.score, advance())
    yield from map(through_autograd, ("word-1", "word-16"))
    yield from (fused("tanh", True), fused("relu", True), fused("tanh", False))


def work() -> None:
    for name, call in calls():
        for _ in range(ROUNDS):
            input()
            print(best_milliseconds({name: call}, SECONDS, rounds=1)[name], name, flush=True)


def take_turn(worker: subprocess.Popen[str]) -> tuple[str, str]:
    """The time and the name of its call, which are empty when it has none left."""
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        os.write(worker.stdin.fileno(), b"\n")
    milliseconds, _, name = worker.stdout.readline().strip().partition(" ")
    return milliseconds, name


def compare(wheels: list[str]) -> None:
    results, workers = Results("builds"), []
    with contextlib.ExitStack() as stack:
        for wheel in wheels:
            zipfile.ZipFile(wheel).extractall(
                folder := stack.enter_context(tempfile.TemporaryDirectory())
            )
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            environment = os.environ | {"PYTHONPATH": folder, "OMP_NUM_THREADS": "1"}
            worker = subprocess.Popen(
                [sys.executable, __file__], env=environment, text=True, **pipes
            )
            workers.append(stack.enter_context(worker))
        while (rounds := [list(map(take_turn, workers)) for _ in range(ROUNDS)])[0][0][0]:
            first, *others = (min(float(time) for time, _ in turns) for turns in zip(*rounds))
            ratios = {f"build_{i}_over_first": x / first for i, x in enumerate(others, 2)}
            results.add(call=rounds[0][0][1].ljust(42), first_ms=first, **ratios)


if __name__ == "__main__":
    compare(sys.argv[1:]) if sys.argv[1:] else work()
