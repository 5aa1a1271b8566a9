"""What `linear_rnnt_loss` and `linear_ctc_loss` have in common."""

import io

import pytest
import torch

import output_layers
from alignloss.torch._fused import layer
from output_layers import assert_near
from torch_cases import deterministic

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
pytestmark = pytest.mark.parametrize("make", [output_layers.ctc, output_layers.transducer])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: 14)


class Model(torch.nn.Module):
    def __init__(self, step, **options):
        super().__init__()
        self.function, self.options = step.fused, options

    def forward(self, first, *rest):
        return 2 * self.function(first.sin(), *rest, **self.options)


def operations(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_matches_the_unfused_computation(make, device, small_chunks, reduction, dtype, tolerance):
    make().to(device, dtype).check(tolerance, reduction=reduction)


def test_labels_on_the_device(make, device):
    step = make().to(device)
    step.labels = [x.to(device) for x in step.labels]
    step.check()


@pytest.mark.parametrize("blank", [0, -1, 8])
def test_blanks_and_no_bias(make, device, blank):
    step = make().to(device)
    step.inputs[-1] = None
    step.check(blank=blank)


def test_strided_inputs(make, device):
    step = make().to(device)
    step.inputs[:-1] = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in step.inputs[:-1]]
    step.check()


def test_forms_of_labels(make, small_chunks):
    step = make()
    targets, frames, counts = step.labels
    expected = step.results()
    flat = torch.cat([row[:count] for row, count in zip(targets, counts)])
    for step.labels in (
        [flat, frames.tolist(), tuple(counts.tolist())],
        [targets.float(), frames.int(), counts.to(torch.uint8)],
    ):
        assert_near(step.results(), expected, 0)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    ("frames", "labels"),
    [((), ()), ((0, 0), (0, 1)), ((0, 3, 0), (0, 1, 2)), ((2, 6), (5, 1)), ((1,), (0,))],
)
def test_empty_and_impossible_samples(make, device, frames, labels, reduction):
    make(frames, labels).to(device).check(reduction=reduction)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_padding_touches_nothing(make, junk):
    step = make()
    expected = step.results()
    targets, frames, counts = step.labels
    with torch.no_grad():
        for n in range(len(frames)):
            targets[n, counts[n] :] = -100
            if make is output_layers.ctc:
                step.inputs[0][frames[n] :, n] = junk
            else:
                step.inputs[0][n, frames[n] :] = step.inputs[1][n, counts[n] + 1 :] = junk
    assert_near(step.results(), expected, 0)


def test_nan_in_a_used_frame_stays_in_its_sample(make, device):
    step = make().to(device)
    step.inputs[0].data[1, 1, 0] = torch.nan
    results, expected = (step.results(f, reduction="none") for f in (step.fused, step.unfused))
    assert results[0].isnan().tolist() == [False, True, False]
    torch.testing.assert_close(results[0], expected[0], equal_nan=True)
    torch.testing.assert_close(results[1][..., 1:], expected[1][..., 1:], equal_nan=True)
    assert results[-1].isnan().all()


def test_masked_classes(make, device):
    step = make().to(device)
    step.inputs[-1].data[7:9] = torch.tensor([-torch.inf, -1e9])
    step.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_half_types(make, device, small_chunks, dtype):
    step, tolerance = make().to(device), 4 * torch.finfo(dtype).eps
    in_float32 = step.results()
    with torch.autocast(device, dtype):
        step.check(tolerance)
        assert step.results()[0] != in_float32[0]
        step.inputs[0] = step.inputs[0].to(dtype)
        step.check(tolerance)
    step.to(dtype).check(tolerance)


def test_a_scaled_float16_gradient_does_not_underflow(make, device):
    step = make(classes=500).to(device)
    step.inputs[-1].data[8] = -14
    with torch.autocast(device, torch.float16):
        fused, unfused = (
            step.results(lambda *inputs, f=f: 1024 * f(*inputs))[-1][8]
            for f in (step.fused, step.unfused)
        )
    assert abs(unfused) > 0 and abs(fused - unfused) < 0.2 * abs(unfused)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_frozen_inputs_cost_no_product(make, reduction):
    def products(trained):
        step = make((40,), (9,))
        for index, x in enumerate(step.inputs):
            x.requires_grad_(index - len(step.inputs) in trained)
        step.check(reduction=reduction)
        names = operations(lambda: step.results(reduction=reduction))
        return names.count("aten::addmm_")

    assert [products(x) for x in ([-1], [-2], [-3], [-1, -2, -3, -4])] == [0, 1, 1, 2]


def test_without_gradients(make):
    step = make()
    with torch.inference_mode():
        names = operations(lambda: step.fused(*step.inputs, *step.labels))
        loss = step.fused(*step.inputs, *step.labels)
    assert "aten::addmm_" not in names
    torch.testing.assert_close(loss, step.unfused(*step.inputs, *step.labels))


def test_backward_twice(make):
    step = make()
    loss = step.fused(*step.inputs, *step.labels)
    first, second = (torch.autograd.grad(3 * loss, step.inputs, retain_graph=True) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_no_second_derivative(make):
    step = make()
    loss = step.fused(*step.inputs, *step.labels)
    (gradient,) = torch.autograd.grad(loss, step.inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_func_grad(make):
    step = make()
    gradient = torch.func.grad(step.fused)(*(x.detach() for x in step.inputs), *step.labels)
    torch.testing.assert_close(-2 * gradient, step.results()[1])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_gives_each_batch_its_own_gradient(make):
    step = make()
    first, *rest = (x.detach() for x in step.inputs)
    gradient_of = torch.func.grad(lambda x: step.fused(x, *rest, *step.labels))
    batches = torch.stack([first, 9 * first])
    expected = torch.stack([gradient_of(x) for x in batches])
    torch.testing.assert_close(torch.vmap(gradient_of)(batches), expected)


def test_deterministic_mode(make, device, monkeypatch):
    """It also fills new tensors with NaN, and so shows a read of anything unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with deterministic():
        step = make().to(device)
        step.check()
        assert_near(step.results(), step.results(), 0)


def test_in_a_compiled_model(make, device):
    model = Model(make())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for step in (make().to(device), make((7, 20), (3, 6)).to(device)):
        assert_near(step.results(compiled), step.results(model))


def test_export(make):
    step, stored = make(), io.BytesIO()
    model = Model(step)
    inputs = (*(x.detach() for x in step.inputs), *step.labels)
    torch.export.save(torch.export.export(model, inputs), stored)
    assert_near(step.results(torch.export.load(stored).module()), step.results(model))


@NO_GPU
@pytest.mark.parametrize("labels_on", ["cpu", "cuda"])
def test_the_waits_for_the_gpu_do_not_grow_with_the_chunks(make, small_chunks, labels_on):
    step = make().to("cuda")
    step.results()  # The kernels check themselves.
    labels = [x.to(labels_on) for x in step.labels]
    losses = []
    for run in (
        lambda: losses.append(step.fused(*step.inputs, *labels, reduction="none").sum()),
        lambda: losses[0].backward(),
    ):
        with torch.profiler.profile() as profile:
            run()
        waits = sum(event.name == "cudaStreamSynchronize" for event in profile.events())
        assert waits <= (1 if make is output_layers.ctc else 3)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda x: x[..., 1:], r"last size must be 8"),
        (0, lambda x: x.double(), r"has type torch.float64, but weight has torch.float32"),
        (0, lambda x: x.to("meta"), r"is on meta, but weight is on cpu"),
        (0, lambda x: x[None], r"has shape \(1, "),
        (-5, lambda x: x.tolist(), r"weight is a list"),
        (-4, lambda x: x[1:], r"bias has 10 classes, but weight has 11"),
        (-3, lambda x: x.index_fill(0, torch.tensor(2), 11), r"targets: sample 2"),
        (-2, lambda x: x + 3 * (x == 5) * x, r"_lengths: sample 2"),
        (-1, lambda x: x[:2], r"target_lengths has shape \(2,\)"),
    ],
)
def test_bad_arguments(make, small_chunks, index, spoil, message):
    step = make()
    arguments = [*step.inputs, *step.labels]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=message):
        step.fused(*arguments)
