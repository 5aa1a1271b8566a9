"""What the fused transducer step asks of a GPU. test_linear_rnnt.py has its results there."""

from unittest import mock

import pytest
import torch

import devices
import stand_in_gpu
from alignloss import _binding
from alignloss.torch._fused import layer
from alignloss.torch._fused.transducer import self_check
from alignloss.torch._fused.transducer.batch import Batch
from alignloss.torch._fused.transducer.dropout import draw_dropout_keys
from alignloss.torch._fused.transducer.hidden import HiddenLayer
from alignloss.torch._fused.transducer.inputs import Inputs
from alignloss.torch._fused.transducer.joiner import Joiner
from output_layers import always_bound, assert_near, count_rows, misleading, sharp, transducer


def both_passes(step, dtype=torch.float32, may_differ=False):
    """As the operators run them. A mode would not see inside those."""
    torch.manual_seed(0)
    tensors = [x.detach() for x in step.inputs]
    keys = draw_dropout_keys(*tensors[:2])
    inputs = Inputs(*tensors, *step.labels, keys, dtype, "tanh", 0.01, -1, None, 0.0, 0.0, 0.0)
    loss, totals = Batch(inputs).forward([True] * 4, may_differ)
    return loss, *Batch(inputs).backward([True] * 4, torch.ones_like(loss), totals, not may_differ)


@pytest.fixture(autouse=True)
def with_bounds(monkeypatch):
    always_bound(monkeypatch)
    yield
    devices.shim().reset()


@pytest.mark.parametrize("make", [lambda: sharp(10), misleading], ids=["sharp", "misleading"])
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("on_host", [(), (1, 2), (0, 1, 2)], ids=str)
def test_a_step_waits_four_times_at_most_and_uploads_once(monkeypatch, make, is_flat, on_host):
    step = make()
    if is_flat:
        step.labels[0] = torch.cat([row[:count] for row, count in zip(*step.labels[::2])])
    expected = both_passes(step)
    stand_in_gpu.all_but(monkeypatch, [step.labels[i] for i in on_host])
    monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: 200)
    monkeypatch.setattr(Batch, "_kept_rows", lambda *_: 10_000)
    with (
        mock.patch.object(_binding, "upload_integers", wraps=_binding.upload_integers) as upload,
        stand_in_gpu.counted() as counts,
    ):
        results = both_passes(step)
    assert 3 <= counts["waits"] <= 4 and upload.call_count == len(on_host)
    assert_near(results, expected)


@pytest.mark.parametrize("kept_rows", [100, 1000, 10_000])
def test_each_group_of_samples_waits_six_times_at_most(monkeypatch, kept_rows):
    step = sharp(6)
    expected = both_passes(step)
    stand_in_gpu.all_but(monkeypatch)
    monkeypatch.setattr(Batch, "_kept_rows", lambda *_: kept_rows)
    with (
        mock.patch.object(Joiner, "settle", autospec=True, side_effect=Joiner.settle) as settle,
        # It reads a list, which no mode sees.
        mock.patch.object(
            HiddenLayer, "starts", autospec=True, side_effect=HiddenLayer.starts
        ) as starts,
        stand_in_gpu.counted() as counts,
    ):
        results = both_passes(step, may_differ=True)
    assert counts["waits"] + starts.call_count <= 3 + 6 * settle.call_count
    assert_near(results, expected)


def test_a_gpu_keeps_logits_in_a_share_of_its_memory(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=2**36)
    )
    step = transducer(classes=1024)
    batch = Batch(Inputs(*step.inputs, *step.labels, None, torch.float16, "tanh", *[0] * 6))
    assert batch._layer.weight.shape == (1024, 8)
    batch._inputs = batch._inputs._replace(weight=mock.Mock(device=torch.device("cuda")))
    assert [batch._kept_rows(x) for x in (1000, 10**7)] == [2000, 2**30 // 2048]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_chunk_takes_twelve_launches_at_most_over_both_passes(monkeypatch, dtype):
    step, found = transducer((12, 9), (4, 2)), []
    stand_in_gpu.all_but(monkeypatch)
    both_passes(step, dtype)  # The kernels check themselves.
    for rows in (1000, 10):
        monkeypatch.setattr(layer, "rows_per_chunk", lambda *_, rows=rows: rows)
        products = count_rows(monkeypatch)
        with stand_in_gpu.counted() as counts:
            both_passes(step, dtype)
        found.append((counts["launches"], len(products)))
    (few, few_chunks), (many, many_chunks) = found
    assert many_chunks >= 8 and (many - few) / (many_chunks - few_chunks) <= 12


def test_gradients_have_the_same_bits_in_any_order_of_threads(monkeypatch):
    step, shim = sharp(6), stand_in_gpu.all_but(monkeypatch)
    first, *others = (shim.reset(order) and both_passes(step) for order in devices.ORDERS)
    for other in others:
        assert all(map(torch.equal, other, first))


@pytest.mark.parametrize(
    ("place", "value"), [((0, (1, 0)), 99), ((0, (1, 0)), -1), ((1, 1), 99), ((2, 1), -3)], ids=str
)
def test_a_bad_integer_on_the_device_gives_its_sample_nan(monkeypatch, place, value):
    step = transducer((12, 9, 5), (4, 3, 2))
    step.labels[place[0]][place[1]] = value
    with pytest.raises(ValueError, match="sample 1"):
        both_passes(step)
    stand_in_gpu.all_but(monkeypatch)
    assert both_passes(step)[0].isnan().tolist() == [False, True, False]


def test_flat_targets_whose_lengths_do_not_add_up_give_nan(monkeypatch):
    step = transducer()
    step.labels[0] = step.labels[0].flatten()
    stand_in_gpu.all_but(monkeypatch)
    assert both_passes(step)[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_the_self_check_tells_right_kernels_from_wrong(monkeypatch, dtype):
    real_step, sides = self_check._step, []

    def step(device, dtype):
        """The first of each two is the GPU's."""
        sides.append(device)
        with pytest.MonkeyPatch.context() as patches:
            if len(sides) % 2:
                stand_in_gpu.all_but(patches)
            if len(sides) == 3:
                patches.setattr(HiddenLayer, "backpropagate", lambda *_: None)
            return real_step(device, dtype)

    monkeypatch.setattr(self_check, "_step", step)
    check = self_check.check_joiner_kernels.__wrapped__
    check(torch.device("cpu"), dtype)
    with pytest.raises(RuntimeError, match="fail their self check"):
        check(torch.device("cpu"), dtype)
