"""The forward pass makes the gradients, and they are right for any weights that come later."""

import pytest
import torch

import stand_in_gpu
from alignloss.torch._fused import layer
from alignloss.torch._fused.transducer import batch, loss
from alignloss.torch._fused.transducer.batch import Batch
from alignloss.torch._fused.transducer.inputs import Inputs
from output_layers import always_bound, assert_near, count_rows, sharp, transducer

FRAMES, LABELS, CLASSES, WIDTH = (30, 25, 0, 28, 12), (9, 6, 2, 0, 8), 13, 8
NODES = sum(t * (u + 1) for t, u in zip(FRAMES, LABELS))
WEIGHTS = {
    "equal": [0.2] * 5,
    "by length": [1 / max(u, 1) for u in LABELS],
    "signs and zeros": [0, -3, 1, 0, 2],
    "infinite with no alignment": [1, 2, torch.inf, 1, 1],
    "far apart": [1e-3, 1, 1, 30, 1],
}


@pytest.fixture(autouse=True, scope="module", params=["cpu", "shim"])
def device(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "shim":
            stand_in_gpu.all_but(monkeypatch)
        yield


def limit_memory(monkeypatch, dtype, products=None, kept=None, chunk=None):
    """Leaves room for so many of the samples' products, and for so many rows of logits."""
    if products is not None:
        height = 16 if dtype.itemsize == 2 or torch.empty(0).is_cuda else CLASSES
        monkeypatch.setattr(batch, "_LEAST_TERM_BYTES", products * height * 16 * dtype.itemsize)
        monkeypatch.setattr(batch, "_MEMORY_SHARE", 10**9)
    if kept is not None:
        monkeypatch.setattr(Batch, "_kept_rows", lambda *_: kept)
    if chunk is not None:
        monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: chunk)


def inputs_of(step):
    tensors = [x.detach() for x in step.inputs]
    return Inputs(*tensors, *step.labels, None, tensors[0].dtype, "tanh", 0, -1, None, 0, 0, 0)


def weighted(step, function, weights):
    losses = function(*step.inputs, *step.labels, reduction="none")
    return losses.detach(), *torch.autograd.grad(losses, step.inputs, losses.new_tensor(weights))


def check(step, results, weights):
    eps = torch.finfo(step.inputs[0].dtype).eps
    assert_near(results, weighted(step, step.unfused, weights), max(2e-5, 4 * eps))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("kept", "chunk"), [(None, None), (360, 70), (90, 40), (0, 200)])
@pytest.mark.parametrize("products", [0, 2, 5])
def test_any_weights_with_any_memory(monkeypatch, products, kept, chunk, dtype):
    limit_memory(monkeypatch, dtype, products, kept, chunk)
    step = transducer(FRAMES, LABELS, CLASSES, WIDTH).to(dtype)
    losses, backward = loss.passes(inputs_of(step), "none", [True] * 4)
    for weights in WEIGHTS.values():
        gradients = [x.to(dtype) for x in backward(losses.new_tensor(weights))]
        check(step, (losses, *gradients), weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kept", [None, 30])
def test_few_nodes_keep_their_factors(monkeypatch, kept, dtype):
    step = transducer((6, 5, 0, 7, 4), (3, 2, 2, 0, 1), 40, 200).to(dtype)
    limit_memory(monkeypatch, dtype, kept=kept)
    totals = Batch(inputs_of(step)).forward([True] * 4, may_differ=True)[1]
    assert len(totals.gradient) and not len(totals.products) and not len(totals.shared)
    for weights in WEIGHTS.values():
        check(step, weighted(step, step.fused, weights), weights)


def test_factors_that_outgrow_their_room_go_on_as_a_sum(monkeypatch):
    """The bounds expect fewer nodes than there turn out to be."""
    step, start = transducer((6, 5, 0, 7, 4), (3, 2, 2, 0, 1), 40, 200), batch.Collector.__init__
    monkeypatch.setattr(
        batch.Collector, "__init__", lambda *x: start(*x[:4], min(x[4], 30 * (40 + 208)), 1, x[6])
    )
    limit_memory(monkeypatch, torch.float32, kept=30)
    totals = Batch(inputs_of(step)).forward([True] * 4, may_differ=True)[1]
    assert len(totals.gradient) and len(totals.shared)
    for weights in WEIGHTS.values():
        check(step, weighted(step, step.fused, weights), weights)


@pytest.mark.parametrize(
    ("products", "weights", "again"),
    [(5, "by length", 0), (0, "equal", 0), (0, "by length", NODES), (2, "by length", 28 + 108)],
)
def test_only_unequal_weights_in_a_shared_sum_multiply_again(monkeypatch, products, weights, again):
    step = transducer(FRAMES, LABELS, CLASSES, WIDTH)
    step.results()  # A GPU's kernels check themselves.
    limit_memory(monkeypatch, torch.float32, products)
    rows = count_rows(monkeypatch)
    check(step, weighted(step, step.fused, WEIGHTS[weights]), WEIGHTS[weights])
    assert sum(rows) == NODES + again


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("is_only_one_made", [False, True])
def test_just_one_gradient_is_asked_for(monkeypatch, is_only_one_made, index):
    """An exported program makes all that were wanted when it was stored."""
    limit_memory(monkeypatch, torch.float32, products=2)
    step, weights = transducer(FRAMES, LABELS, CLASSES, WIDTH), WEIGHTS["by length"]
    wanted, whole = [i == index for i in range(4)], Batch(inputs_of(step))
    losses, totals = whole.forward(wanted if is_only_one_made else [True] * 4, may_differ=True)
    gradient = whole.backward(wanted, torch.tensor(weights), totals)[index]
    expected = weighted(step, step.unfused, weights)
    assert_near((losses, gradient), (expected[0], expected[1 + index]))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_reduction_is_only_a_hint_to_the_passes(reduction):
    step = transducer(FRAMES, LABELS, CLASSES, WIDTH)
    losses, backward = loss.passes(inputs_of(step), reduction, [True] * 4)
    for weights in WEIGHTS.values():
        check(step, (losses, *backward(torch.tensor(weights))), weights)


def test_a_sample_that_does_not_fit_multiplies_only_its_end_twice(monkeypatch):
    step = transducer((40,), (4,))
    step.results()
    limit_memory(monkeypatch, torch.float32, kept=160)
    rows = count_rows(monkeypatch)
    step.check()
    assert 200 < sum(rows) <= 200 + 60


@pytest.mark.parametrize("kept", [100, 400, 700])
def test_later_rounds_are_kept_as_far_as_they_fit(monkeypatch, kept):
    always_bound(monkeypatch)
    limit_memory(monkeypatch, torch.float32, kept=kept, chunk=150)
    sharp(6).check(reduction="none")


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_our_own_scale_never_overflows_float16(size, reduction, activation):
    """The blank is unlikely, so its row of the gradient sums a term from every frame."""
    step = transducer((300, 280), (2, 3), width=8)
    for side in step.inputs[:2]:
        side.data.abs_().mul_(size)
    step.inputs[2].data /= 30 * size if activation == "relu" else 1 / size
    step.inputs[3].data[-1] = -8
    options = {"activation": activation, "reduction": reduction, "fastemit_lambda": 0.5}
    with torch.autocast("cpu", torch.float16):
        results = step.results(**options)
    assert_near(results[1:], step.results(step.unfused, **options)[1:], 0.2)
