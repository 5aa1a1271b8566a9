"""Each PyTorch loss as a module, with a small input, for the tests that all of them must pass."""

import contextlib
from unittest import mock

import torch

from alignloss import _binding
from alignloss.torch import CTCLoss, RNNTLoss, install, uninstall
from alignloss.torch._autograd import host

KINDS = ["ctc", "rnnt"]


def module(kind, **options):
    if kind == "ctc":
        return CTCLoss(**{"from_logits": True} | options)
    return RNNTLoss(blank=0, **options)


def inputs(kind, samples=3, frames=6, dtype=torch.float32):
    """Scores, targets and both lengths. All samples but the first are padded."""
    generator = torch.Generator().manual_seed(samples)
    shape = (
        (frames, samples, 4) if kind == "ctc" else (samples, frames, 3, 7 if kind == "tdt" else 4)
    )
    is_short = torch.arange(samples) > 0
    return (
        torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True),
        torch.randint(1, 4, (samples, 2), generator=generator),
        frames - 2 * is_short,
        2 - torch.arange(samples) % 3,
    )


def loss_and_gradient(function, scores, *labels, **options):
    loss = function(scores, *labels, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), scores)[0]


@contextlib.contextmanager
def deterministic():
    """This also fills new memory, so that the gaps in `saved` compare equal."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def installed():
    install()
    try:
        yield
    finally:
        uninstall()


@contextlib.contextmanager
def counted_calls():
    """Lists each problem that is described to the core."""

    def describe(**fields):
        calls.append(fields)
        return problem(**fields)

    def run(*arguments):
        call = on_host(*arguments)
        calls.extend([] if call is None else [arguments[-1]])
        return call

    calls, problem, on_host = [], _binding.Problem, host.describe
    with (
        mock.patch.object(_binding, "Problem", describe),
        mock.patch.object(host, "describe", run),
    ):
        yield calls
