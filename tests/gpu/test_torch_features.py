"""Every PyTorch loss on a GPU, against itself on the CPU in float64, and in a captured graph."""

import functools

import hardware
import pytest
import torch
from hardware import TENSOR_DEVICE, only_on_hardware

import alignloss.torch as ours
from alignloss.torch import k2

N, T, U, C, H = 3, 40, 35, 130, 16
DURATIONS = (0, 1, 2, 4)
LINEAR = [(N, T, H), (N, U + 1, H)]
PLACES = {"device": "DDD", "lengths on the host": "DHH", "host": "HHH"}


def wildcards(logits, targets, *lengths):
    targets = targets.where(targets % 4 != 0, C)
    return ours.ctc_loss(logits.log_softmax(-1), targets, *lengths, wildcard=C)


def shared_inputs(logits, targets, frames, counts):
    return ours.ctc_loss(
        logits, targets, frames[:2], counts, from_logits=True, input_indices=[0, 1, 0]
    )


def linear_tdt(*arguments):
    return ours.linear_rnnt_loss(*arguments, blank=0, durations=DURATIONS, sigma=0.05)


def as_k2(lm, symbols, frames, labels):
    boundary = torch.stack([0 * labels, 0 * frames, labels, frames], 1)
    return symbols.to(lm.device), boundary.to(lm.device)


def k2_smoothed(rnnt_type, am, lm, *labels):
    symbols, boundary = as_k2(lm, *labels)
    return k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0.25, 0.1, boundary, rnnt_type)


def k2_pruned(rnnt_type, am, lm, *labels):
    symbols, boundary = as_k2(lm, *labels)
    _, occupancies = k2.rnnt_loss_simple(
        lm.double(), am.double(), symbols, 0, boundary, rnnt_type, return_grad=True
    )
    # Rounded, so that both devices break near ties alike.
    ranges = k2.get_rnnt_prune_ranges(*((64 * x).round() for x in occupancies), boundary, 5)
    logits = torch.add(*k2.do_rnnt_pruning(am, lm, ranges)).tanh()
    return k2.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary, rnnt_type)


# Each is a loss of some floating tensors and then the labels, with the shapes of those tensors.
CAPTURABLE = {
    "ctc": (functools.partial(ours.ctc_loss, from_logits=True), [(2 * T, N, C)]),
    "wildcards": (wildcards, [(2 * T, N, C)]),
    "rnnt": (functools.partial(ours.rnnt_loss, blank=0), [(N, T, U + 1, C)]),
    "tdt": (
        functools.partial(ours.tdt_loss, blank=0, durations=DURATIONS, sigma=0.05),
        [(N, T, U + 1, C + 4)],
    ),
}
FEATURES = CAPTURABLE | {
    "shared inputs": (shared_inputs, [(2 * T, 2, C)]),
    "linear ctc": (ours.linear_ctc_loss, [(2 * T, N, H), (C, H), (C,)]),
    "linear rnnt": (functools.partial(ours.linear_rnnt_loss, blank=0), [*LINEAR, (C, H), (C,)]),
    "linear tdt": (linear_tdt, [*LINEAR, (C + 4, H), (C + 4,)]),
    **{
        f"{loss.__name__} {kind}": (functools.partial(loss, kind), [(N, T, C), (N, U + 1, C)])
        for loss in (k2_smoothed, k2_pruned)
        for kind in ("regular", "modified")
    },
}


def arguments(shapes, seed, places="HHH", dtype=torch.float32, device=TENSOR_DEVICE):
    """`places` says whether the targets, and each of the lengths, are on the Device or Host."""
    torch.manual_seed(seed)
    floats = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    labels = (
        torch.randint(1, C, (N, U)),
        torch.tensor([T, T - 3 - seed, 9]),
        torch.tensor([U - 5, 20 + seed, 1]),
    )
    return floats, [x.to(device) if place == "D" else x for x, place in zip(labels, places)]


def step(loss_of, floats, labels):
    loss = loss_of(*floats, *labels)
    return loss.detach(), *torch.autograd.grad(loss, floats)


def assert_close(results, exact):
    assert exact[0].isfinite()
    for result, wanted in zip(results, exact, strict=True):
        assert (result.cpu() - wanted).norm() <= 2e-5 * wanted.norm()


@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("loss_of", "shapes"), FEATURES.values(), ids=FEATURES)
def test_it_agrees_with_the_cpu(loss_of, shapes, places, monkeypatch):
    exact = step(loss_of, *arguments(shapes, 0, dtype=torch.float64, device="cpu"))
    if hardware.IS_REHEARSAL:
        hardware.send_tensors_to_the_shim(monkeypatch)
    assert_close(step(loss_of, *arguments(shapes, 0, places)), exact)


@only_on_hardware
@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("loss_of", "shapes"), CAPTURABLE.values(), ids=CAPTURABLE)
class TestWholeProgram:
    def test_a_captured_step_replays_on_new_inputs(self, loss_of, shapes, places):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            floats, labels = arguments(shapes, 0, places)
            step(loss_of, floats, labels)
        if "H" in places:
            with (
                pytest.raises(RuntimeError, match="tensors on the host"),
                torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
            ):
                step(loss_of, floats, labels)
            labels = [labels[0].cuda(), *(x.tolist() for x in labels[1:])]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = step(loss_of, floats, labels)
        new_floats, new_labels = arguments(shapes, 1)
        for old, new in zip(floats + labels, new_floats + new_labels):
            if not isinstance(old, list):  # A list stays as it was captured.
                old.detach().copy_(new.detach())
        graph.replay()
        on_cpu = [x.detach().cpu().double().requires_grad_() for x in floats]
        assert_close(results, step(loss_of, on_cpu, [torch.as_tensor(x).cpu() for x in labels]))

    def test_a_step_never_synchronises(self, loss_of, shapes, places):
        inputs = arguments(shapes, 0, places)
        first = step(loss_of, *inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = step(loss_of, *inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(second, first, rtol=0, atol=0)
