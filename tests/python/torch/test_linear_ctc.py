import pytest
import torch
import torch.nn.functional as F

from alignloss._check.routes import torch_fused
from alignloss.torch._fused import ctc as linear_ctc
from alignloss.torch._fused import layer
from alignloss.torch._fused.layer import OutputLayer
from output_layers import assert_near, count_rows, ctc


def stock(hidden, weight, bias, *labels, **options):
    return F.ctc_loss(F.linear(hidden, weight, bias).log_softmax(-1), *labels, **options)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_matches_pytorch(reduction):
    step = ctc((30, 2, 17, 9), (10, 5, 0, 4), classes=300)
    options = {"reduction": reduction, "zero_infinity": True}
    assert_near(
        step.results(**options),
        [x.float() for x in step.to(torch.float64).results(stock, **options)],
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_one_sample(reduction):
    step = ctc((9,), (3,))
    step.inputs[0] = step.inputs[0][:, 0]
    step.labels = [x[0] for x in step.labels]
    step.check(reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_sample_too_long_to_hold_is_cut(monkeypatch, reduction):
    monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: 5)
    multiplied_rows = count_rows(monkeypatch)
    monkeypatch.setattr(linear_ctc, "_MOST_SAMPLE_BYTES", 0)
    ctc().check(reduction=reduction)
    assert max(multiplied_rows) == 5


def test_each_unpadded_frame_is_multiplied_once(monkeypatch):
    monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: 14)
    multiplied_rows = count_rows(monkeypatch)
    ctc((12, 9, 5, 13), (4, 0, 2, 1)).results()
    assert multiplied_rows == [12, 9 + 5, 13]


def test_the_installations_check_multiplies_in_full_float32(monkeypatch):
    """TF32, as NVIDIA's images set it, would pass for a fault of ours."""
    seen, multiply = set(), OutputLayer.logits
    monkeypatch.setattr(
        OutputLayer,
        "logits",
        lambda *x: seen.add(torch.get_float32_matmul_precision()) or multiply(*x),
    )
    torch.set_float32_matmul_precision("high")
    try:
        torch_fused.prepare("cpu", torch_fused.LAYER_CASES[0])()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"highest"}
