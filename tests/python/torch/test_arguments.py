"""Edge cases and errors that all the PyTorch functions share."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from alignloss.torch import forced_align
from torch_cases import KINDS, inputs, loss_and_gradient, module

every_loss = pytest.mark.parametrize("kind", KINDS)


def function_of(kind):
    return (
        (lambda x, *labels: forced_align(x.transpose(0, 1), *labels))
        if kind == "align"
        else module(kind)
    )


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_empty_batch_costs_nothing(kind, reduction):
    scores, *labels = inputs(kind, 0)
    loss, gradient = loss_and_gradient(module(kind, reduction=reduction), scores, *labels)
    assert (loss.shape, loss.item(), gradient.shape) == ((), 0, scores.shape)


@pytest.mark.parametrize("kind", [*KINDS, "align"])
@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda x: x.long(), "has type torch.int64"),
        (1, lambda x: x + 9, "sample 0 has label"),
        (1, lambda x: x[:2], r"targets has shape \(2, 2\)"),
        (1, lambda x: x.bfloat16() + 0.5, "not a whole number"),
        (1, lambda x: x.tolist(), "targets is a list"),
        (1, lambda x: np.ma.masked_equal(x.numpy(), 1), "targets is a MaskedArray"),
        (2, lambda x: np.ma.masked_equal(x.numpy(), 4), "masked array"),
        (3, lambda x: np.ma.masked_equal(x.numpy(), 1), "masked array"),
        (3, lambda x: list(np.ma.masked_equal(x.numpy(), 1)), "masked array"),
        (3, lambda x: torch.masked.masked_tensor(x, x > 0), "masked array"),
        (2, lambda x: x + 1, "sample 0 has length 7"),
        (2, lambda x: x[:2], r"has shape \(2,\)"),
        (2, lambda x: x > 0, "has type bool"),
        (2, lambda x: [2**70] * 3, "whole numbers|not an array of numbers"),
        (3, lambda x: ["2", "1", "0"], "not an array of numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_errors_are_both_runtime_errors_and_value_errors(kind, place, spoil, message):
    arguments = list(inputs("ctc" if kind == "align" else kind))
    arguments[place] = spoil(arguments[place])
    with pytest.raises(RuntimeError, match=message) as caught:
        function_of(kind)(*arguments)
    assert isinstance(caught.value, ValueError)


@every_loss
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.int(),
        lambda x: x.to(torch.uint8),
        lambda x: x.half(),
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x if x.dim() == 2 else x[:, None],
        lambda x: x if x.dim() == 2 else x.numpy(),
        lambda x: x if x.dim() == 2 else list(x),
        lambda x: x if x.dim() == 2 else tuple(x.numpy()),
    ],
)
def test_labels_in_any_form(kind, form):
    scores, *labels = inputs(kind)
    expected = loss_and_gradient(module(kind, reduction="none"), scores, *labels)
    result = loss_and_gradient(module(kind, reduction="none"), scores, *map(form, labels))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


# PyTorch itself aborts if Python exits while a daemon thread allocates or frees a tensor. So each
# thread makes one call, and Python exits once both have computed for a while.
EXIT_DURING_A_CALL = """
import atexit, threading, time

@atexit.register  # Before PyTorch's handlers, so that it runs last.
def start_the_calls():
    for thread, go in calls:
        if not hasattr(time, "pthread_getcpuclockid"):  # Only Linux has it.
            go.set(), time.sleep(0.02)
            continue
        clock = time.pthread_getcpuclockid(thread.ident)
        time.slow.clocks.append(clock)
        before = time.clock_gettime(clock)
        go.set()
        while thread not in losses and time.clock_gettime(clock) < before + 0.003:
            time.sleep(0.001)

import torch
from alignloss.torch import ctc_loss

def train(frames, go):
    scores = torch.zeros(frames, 1, 8, requires_grad=True)
    targets = torch.ones(1, frames // 4).long()
    ctc_loss(scores[:4], targets[:, :1], (4,), (1,))
    ready.release()
    go.wait()
    losses[threading.current_thread()] = ctc_loss(scores, targets, (frames,), (frames // 4,))
    threading.Event().wait()

class SlowToExit:
    clocks = []

    def __del__(self, sleep=time.sleep, read=getattr(time, "clock_gettime", None)):
        sleep(0.4)
        for clock in self.clocks:
            read(clock)  # Raises if the thread was unwound, and not stopped where it was.

ready, calls, losses, time.slow = threading.Semaphore(0), [], {}, SlowToExit()
for frames in (100_000, 6_000):  # One call outlasts Python's exit, and the other ends during it.
    go = threading.Event()
    thread = threading.Thread(target=train, args=(frames, go), daemon=True)
    thread.start()
    ready.acquire()
    calls.append((thread, go))
"""


def test_python_exits_while_daemon_threads_are_in_the_loss():
    result = subprocess.run(
        [sys.executable, "-c", EXIT_DURING_A_CALL], capture_output=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, b"")
