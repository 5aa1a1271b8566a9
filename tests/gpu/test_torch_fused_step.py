"""The transducer step that skips nodes, against the unfused one in float64."""

import copy
from unittest import mock

import hardware
import pytest
import torch
from hardware import TENSOR_DEVICE

import alignloss.torch
import output_layers
import stand_in_gpu
from alignloss.torch._fused.transducer import batch
from alignloss.torch._fused.transducer.hidden import HiddenLayer

# Large enough that a GPU chooses bounds by itself, with an odd vocabulary.
LARGE = {
    "frames": range(160, 144, -1),
    "labels": range(50, 34, -1),
    "classes": 1025,
    "width": 640,
}
TOLERANCES = {
    "float64": 1e-10,
    "float32": 2e-5,
    "tf32": 8 * 2**-10,
    "float16": 8 * 2**-11,
    "bfloat16": 8 * 2**-8,
}
LOSSES = {"rnnt": {}, "tdt": {"durations": (0, 1, 2, 3, 4), "sigma": 0.02, "activation": "relu"}}
each_case = pytest.mark.parametrize("precision", TOLERANCES)


@pytest.fixture
def on_the_shim(monkeypatch):
    if hardware.IS_REHEARSAL:
        stand_in_gpu.all_but(monkeypatch)


def model(kind, margin, **sizes):
    step = output_layers.sharp(margin, **sizes)
    if (
        kind == "tdt"
    ):  # A ReLU needs a clock that stays small, and the blank precedes the durations.
        encoded, predicted, weight, bias = (x.data for x in step.inputs)
        encoded[..., 0] /= 256
        predicted[..., 0] /= 256
        weight[-6], bias[-6] = weight[-1], margin / 2
        weight[-5:] /= 10
        bias[-5:] = torch.tensor([0, margin / 2, 0, 0, 0])
        step.labels[0].clamp_(max=len(weight) - 7)
    return step


def compare(step, precision, **options):
    """Returns the share of the nodes that had a gradient."""
    step = step.to(TENSOR_DEVICE, torch.float64 if precision == "float64" else torch.float32)
    is_half = precision.endswith("16")
    if is_half:
        step = step.to(getattr(torch, precision))
    exact = step.to(torch.float64).results(step.unfused, **options)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    step.results(**options)  # The kernels check themselves.
    with (
        mock.patch.object(batch, "make_probes", wraps=batch.make_probes) as probes,
        mock.patch.object(
            HiddenLayer, "backpropagate", autospec=True, side_effect=HiddenLayer.backpropagate
        ) as backward,
    ):
        results = step.results(**options)
    assert probes.called
    for result, right in zip(results, exact, strict=True):
        assert (result - right).norm() <= TOLERANCES[precision] * right.norm()
    used = sum(len(call.args[1]) for call in backward.call_args_list)
    return used / int(step.labels[1] @ (step.labels[2] + 1))


@each_case
@pytest.mark.parametrize("kind", LOSSES)
def test_a_small_step_with_bounds(on_the_shim, monkeypatch, kind, precision):
    output_layers.always_bound(monkeypatch)
    assert compare(model(kind, 4), precision, reduction="none", **LOSSES[kind]) < 1


class TestWholeProgram:
    @pytest.fixture
    def sizes(self, monkeypatch):
        if not hardware.IS_REHEARSAL:
            return LARGE
        output_layers.always_bound(monkeypatch)
        return {"classes": 131}

    @each_case
    @pytest.mark.parametrize("reduction", ["none", "sum"])
    @pytest.mark.parametrize("margin", [0, 8], ids=["untrained", "sharp"])
    @pytest.mark.parametrize("kind", LOSSES)
    def test_a_step_of_real_size(self, on_the_shim, sizes, kind, margin, reduction, precision):
        step = model(kind, margin, **sizes)
        assert compare(step, precision, reduction=reduction, **LOSSES[kind]) < 1

    @pytest.mark.parametrize("precision", ["float32", "float16"])
    def test_in_groups_of_samples(self, on_the_shim, sizes, monkeypatch, precision):
        step = model("rnnt", 0, **sizes)
        rows = int(step.labels[1] @ (step.labels[2] + 1)) // 4
        monkeypatch.setattr(batch.Batch, "_kept_rows", lambda *_: rows)
        compare(step, precision, reduction="none")

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_fuse(self, sizes, dtype):
        step = model("rnnt", 4, **sizes).to(TENSOR_DEVICE)
        plain = Joiner(*step.inputs[2:])
        fused = alignloss.torch.fuse(copy.deepcopy(plain))

        def results(joiner):
            with torch.autocast(TENSOR_DEVICE, dtype, enabled=dtype != torch.float32):
                loss = alignloss.torch.rnnt_loss(joiner(*step.inputs[:2]), *step.labels)
            inputs = [*step.inputs[:2], *joiner.parameters()]
            return loss.detach(), *torch.autograd.grad(16 * loss, inputs)

        for result, right in zip(results(fused), results(plain), strict=True):
            assert (result - right).norm() <= max(2e-5, 4 * torch.finfo(dtype).eps) * right.norm()
        assert not alignloss.torch.fuse_status(fused).computed


class Joiner(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.output = torch.nn.Linear(*weight.shape[::-1], device=weight.device)
        self.output.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, encoded, predicted):
        return self.output((encoded[:, :, None] + predicted[:, None]).tanh())
