"""`paddle.nn.CTCLoss` after `alignloss.paddle.install()`, beside itself before."""

from collections.abc import Callable
from typing import Any

import paddle

import alignloss
import alignloss.paddle
from batches import Batch, Contest, Step


def contests(batch: Batch, threads: int) -> list[Contest]:
    if batch.kind != "ctc":
        return []
    alignloss.set_num_threads(threads)
    logits = paddle.to_tensor(batch.logits, stop_gradient=False)
    lengths = (paddle.to_tensor(x, "int64") for x in (batch.input_lengths, batch.target_lengths))
    labels = (paddle.to_tensor(batch.targets, "int32"), *lengths)
    loss_of = paddle.nn.CTCLoss(reduction="none")

    def step(switch: Callable[[], None]) -> Step:
        def run() -> tuple[Any, Any]:
            switch()
            loss = loss_of(logits, *labels)
            return loss.detach(), paddle.grad(loss, logits)[0]

        return run

    return [Contest("Paddle", step(alignloss.paddle.install), step(alignloss.paddle.uninstall))]
