"""The PyTorch front end's code for CUDA tensors, on CPU tensors that pass for them and the shim."""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

import alignloss.torch
import conformance
import devices
import stand_in_gpu
from alignloss import _binding, _warnings
from alignloss.torch._autograd import routes
from alignloss.torch._autograd.upload import _move
from alignloss.torch._core import devices as served
from alignloss.torch._core import integers
from conformance import KINDS, random_case
from torch_cases import counted_calls, inputs, installed

PLACES = ["".join(places) for places in itertools.product("DH", repeat=3)]


@pytest.fixture
def to_device(monkeypatch):
    """Marks a tensor's memory as a GPU's, which the host may not read. A capture is under way."""
    storages = {}

    def mark(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor
        return tensor

    def is_marked(tensor):
        return tensor.untyped_storage()._cdata in storages

    def refuse_on_device(name, original):
        def read(tensor, *arguments, **keywords):
            assert not is_marked(tensor), f"{name} would wait for the GPU"
            return original(tensor, *arguments, **keywords)

        return read

    for name in ("tolist", "numpy", "item", "cpu", "__bool__", "__int__", "__index__"):
        monkeypatch.setattr(torch.Tensor, name, refuse_on_device(name, getattr(torch.Tensor, name)))
    shim = stand_in_gpu.stand_in(monkeypatch, is_marked, is_capturing=True)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *sizes, **options: mark(empty(*sizes, **options)))
    yield mark
    shim.reset()


def step(case, to_device, places, dtype=torch.int64, flat=False, reduction="none"):
    """`places` says whether the targets, and each of the lengths, are on the Device or the Host."""
    targets = np.concatenate(case.target_list) if flat else case.targets
    arrays = (targets, case.input_lengths, case.target_lengths)
    labels = [torch.tensor(array, dtype=dtype) for array in arrays]
    labels = [to_device(x) if place == "D" else x for x, place in zip(labels, places)]
    scores = to_device(torch.tensor(case.scores, requires_grad=True))
    function = functools.partial(getattr(alignloss.torch, f"{case.kind}_loss"), **case.options)
    if case.kind == "ctc":
        loss = function(scores.transpose(0, 1), *labels, 0, reduction, from_logits=True)
    else:
        loss = function(scores, *labels, blank=0, reduction=reduction)
    (gradient,) = torch.autograd.grad(loss.sum(), scores)
    return loss.detach().clone().numpy(), gradient.clone().numpy()


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_labels_in_any_place(to_device, kind, places):
    case = random_case(kind, 3, 12, 6, 4, ragged=True)
    for dtype in (torch.int64, torch.int32, torch.uint8, torch.float32):
        case.check(*step(case, to_device, places, dtype))


@pytest.mark.parametrize("places", PLACES)
def test_the_mean_of_flat_targets_uploads_each_host_array_once(to_device, places):
    case = random_case("ctc", 3, 12, 6, 4, ragged=True)
    with mock.patch.object(_binding, "upload_integers", wraps=_binding.upload_integers) as upload:
        loss, gradient = step(case, to_device, places, flat=True, reduction="mean")
    weights = 1 / (3 * case.target_lengths)
    np.testing.assert_allclose(loss, case.expected[0] @ weights, 1e-6)
    np.testing.assert_allclose(gradient, (case.expected[1].T * weights).T, atol=1e-6)
    # The compiled route has the core upload them.
    assert upload.call_count == (0 if places in ("HHH", "DHH") else places.count("H"))


@pytest.mark.parametrize("places", ["HHH", "DHH", "DDD"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_core_reduces_and_pytorch_launches_nothing(to_device, kind, reduction, places):
    case = random_case(kind, 40, 6, 6, 2, ragged=True)
    with mock.patch.object(routes, "DirectCall", None), mock.patch.object(routes, "reduce", None):
        loss, gradient = step(case, to_device, places, reduction=reduction)
    weights = np.full(40, 1 / 40 if reduction == "mean" else 1)
    if (kind, reduction) == ("ctc", "mean"):
        weights /= np.maximum(case.target_lengths, 1)
    np.testing.assert_allclose(loss, case.expected[0] @ weights, 1e-6)
    np.testing.assert_allclose(gradient, (case.expected[1].T * weights).T, atol=1e-6)


@pytest.mark.parametrize("case", conformance.bad_cases("ctc")[-6:], ids=str)
def test_a_bad_integer_raises_on_the_host_and_is_nan_on_the_device(to_device, case):
    with pytest.raises(RuntimeError, match=case.error):
        step(case, to_device, "HHH")
    assert np.isnan(step(case, to_device, "DDD")[0]).tolist() == [False, True, False]


def test_a_fraction_on_the_device_is_nan(to_device):
    case = random_case("ctc", 2, 12, 6, 4).replace(input_lengths=np.array([12, 7.5]))
    assert np.isnan(step(case, to_device, "DDD", torch.float32)[0]).tolist() == [False, True]


def test_shapes_on_the_device_are_checked(to_device):
    case = random_case("ctc", 2, 12, 6, 4).replace(input_lengths=np.array([12]))
    with pytest.raises(RuntimeError, match=r"input_lengths has shape \(1,\)"):
        step(case, to_device, "DDD")


def test_shares_are_refused_on_the_host_and_nan_on_the_device(to_device):
    case = random_case("ctc", 2, 12, 6, 1).replace(input_lengths=np.ones(2))
    with pytest.raises(RuntimeError, match="relative lengths"):
        step(case, to_device, "DHH", torch.float32)
    assert np.isnan(step(case, to_device, "DDD", torch.float32)[0]).all()


@pytest.mark.parametrize("fault", ["old driver", "no kernel image", "ROCm"])
def test_install_leaves_a_gpu_that_we_cannot_serve_to_the_original(to_device, monkeypatch, fault):
    shim = devices.shim().reset(fault=fault)
    monkeypatch.setattr(torch.version, "hip", "7.0" if fault == "ROCm" else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(served, "raw_stream", lambda gpu: shim.stream)
    monkeypatch.setattr(served, "_obstacle", functools.cache(served._obstacle.__wrapped__))
    monkeypatch.setattr(_warnings, "_warned", set())
    scores, *labels = inputs("ctc")
    expected = torch.nn.functional.ctc_loss(scores, *labels)
    with installed(), counted_calls() as calls, pytest.warns(UserWarning) as caught:
        losses = [torch.nn.functional.ctc_loss(to_device(scores), *labels) for _ in range(2)]
    assert all(torch.equal(loss, expected) for loss in losses) and not calls
    assert ["the original losses run on cuda" in str(x.message) for x in caught] == [True]


@pytest.mark.parametrize("places", PLACES[1:])
@pytest.mark.parametrize("route", ["compiled", "direct", "operator"])
def test_a_capture_refuses_integers_that_could_be_refilled(to_device, monkeypatch, route, places):
    monkeypatch.setattr(integers, "is_capturing", lambda: True)
    if route == "direct":
        monkeypatch.setattr(routes.host, "describe", lambda *_: None)
    if route == "operator":
        monkeypatch.setattr(routes.host, "are_plain", lambda *_: False)
    for kind in KINDS:
        with pytest.raises(RuntimeError, match="tensors on the host"):
            step(random_case(kind, 3, 12, 6, 4), to_device, places)


def test_a_capture_takes_tensors_on_the_gpu_and_tuples(to_device, monkeypatch):
    monkeypatch.setattr(integers, "is_capturing", lambda: True)
    case = random_case("rnnt", 2, 12, 6, 4)
    case.check(*step(case, to_device, "DDD"))
    scores, targets = (to_device(torch.tensor(x)) for x in (case.scores, case.targets))
    for given in (targets, to_device(targets.short())):  # The second is not the usual form.
        loss = alignloss.torch.rnnt_loss(scores, given, (12, 12), [4, 4], 0, reduction="none")
        np.testing.assert_allclose(loss.clone().numpy(), case.expected[0], 1e-6)
    with pytest.raises(RuntimeError, match="tensors on the host"):
        _move(torch.tensor([1]), torch.device("cpu"))
