"""What the CUDA backend does on first contact with a device: the shim, with faults planted."""

import functools
import itertools
import re

import numpy as np
import pytest

import alignloss
import arc_oracle
import devices
from alignloss import _binding, reference
from alignloss._numpy import arrays
from conformance import Case, random_case
from devices import run

OPTIONS = {"ctc": {}, "rnnt": {}, "tdt": {"durations": [0, 1, 3]}}
OPTIONS["arcs"] = {"kind": _binding.ARCS, "arc_steps": [1, 0, 0, 1, 2, 1]}
CASE = random_case("ctc", 2, 9, 5, 3)
UNUSED_GPUS = itertools.count(1)


@pytest.fixture
def device():
    yield devices.shim()
    devices.shim().reset()


def example(kind):
    """The batch that self_check.cu makes up."""
    shape = (2, 70, 11) if kind == "ctc" else (2, 6, 35, 3 if kind == "arcs" else 11)
    targets = (1 + np.arange(68) ** 2 // 3 % 7).reshape(2, 34)
    batch = (made_up_scores(shape), targets, np.full(2, shape[1]), np.array([34, 3]))
    return Case("example", "rnnt" if kind == "arcs" else kind, *batch, options=OPTIONS[kind])


def made_up_scores(shape):
    return (np.arange(np.prod(shape)) ** 2 % 31 / 8 - 2).reshape(shape).astype(np.float32)


def figures(loss, values):
    return loss.sum(dtype=float), values.ravel() @ (np.arange(values.size) % 7 - 3.0)


def stated_figures(error):
    stated = re.search(r"has loss (\S+) and checksum (\S+),", str(error.value))
    return np.array(stated.groups(), float)


def known_answer(kind):
    if kind == "arcs":
        return figures(*arc_oracle.bare(example(kind), OPTIONS[kind]["arc_steps"]))
    return figures(*example(kind).run(reference))


def best_path_figures(kind, dtype, device, monkeypatch):
    if kind not in ("ctc", "monotonic"):
        return figures(*run(device, example(kind).astype(dtype), best_path=1))
    with monkeypatch.context() as patch:
        place = {"cuda": isinstance(device, devices.Shim), "stream": device.stream}
        patch.setattr(arrays, "describe", functools.partial(arrays.describe, **place))
        if kind == "ctc":
            case = example(kind).astype(dtype)
            batch = (case.scores, case.targets, case.input_lengths, case.target_lengths)
            found = alignloss.ctc_align(*batch, layout="NTC")
            return figures(-found.log_prob, found.path)
        value = made_up_scores((2, 70, 35)).astype(dtype)
        mask = np.broadcast_to(np.arange(35) <= np.reshape([34, 3], (2, 1, 1)), value.shape)
        taken = alignloss.maximum_path(value, mask, layout="NTL")
        return figures(-value * taken, taken.argmax(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("kind", OPTIONS)
def test_faulty_kernels_are_refused_until_they_give_the_known_answer(device, kind, dtype):
    case, number = example(kind).astype(dtype), next(UNUSED_GPUS)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"fail their self check on GPU {number}") as error:
            run(device.reset(fault="wrong shuffle", number=number), case)
    np.testing.assert_allclose(stated_figures(error), known_answer(kind), 1e-5)
    loss, _ = run(device.reset(number=number), case)
    np.testing.assert_allclose(loss.sum(), known_answer(kind)[0], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("kind", [*OPTIONS, "monotonic"])
def test_best_paths_have_a_check_of_their_own(device, kind, dtype, monkeypatch):
    number = next(UNUSED_GPUS)
    if kind in OPTIONS:
        run(device.reset(number=number), example(kind).astype(dtype))
    fault = "idle kernels" if kind == "arcs" else "wrong shuffle"  # Bare arcs take no shuffle.
    with pytest.raises(RuntimeError, match=f"on GPU {number}: a known example's best") as error:
        best_path_figures(kind, dtype, device.reset(fault=fault, number=number), monkeypatch)
    on_cpu = best_path_figures(kind, np.float64, devices.Host(), monkeypatch)
    np.testing.assert_allclose(stated_figures(error), on_cpu, 1e-5)
    on_shim = best_path_figures(kind, dtype, device.reset(number=number), monkeypatch)
    np.testing.assert_allclose(on_shim, on_cpu, atol=0.02 if dtype is np.float16 else 1e-3)


def test_each_type_is_checked_once_on_each_gpu(device):
    number = next(UNUSED_GPUS)
    CASE.check(*run(device.reset(number=number), CASE))
    loss, _ = run(device.reset(fault="wrong shuffle", number=number), CASE)
    assert not np.allclose(loss, CASE.expected[0])
    with pytest.raises(RuntimeError, match="self check"):
        run(device, CASE.astype(np.float16))


def test_the_check_waits_until_no_graph_is_being_captured(device):
    number = next(UNUSED_GPUS)
    CASE.check(*run(device.reset(is_capturing=True, number=number), CASE))
    with pytest.raises(RuntimeError, match="self check"):
        run(device.reset(fault="wrong shuffle", number=number), CASE)


def test_a_variable_skips_the_check(device, monkeypatch):
    device.reset(fault="wrong shuffle", number=next(UNUSED_GPUS))
    monkeypatch.setenv("ALIGNLOSS_SKIP_SELF_CHECK", "1")
    assert not np.allclose(run(device, CASE)[0], CASE.expected[0])
    monkeypatch.setenv("ALIGNLOSS_SKIP_SELF_CHECK", "0")
    with pytest.raises(RuntimeError, match="ALIGNLOSS_SKIP_SELF_CHECK=1 skips"):
        run(device, CASE)


@pytest.mark.parametrize("is_first_use", [True, False])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no driver", "there is no NVIDIA driver"),
        ("old driver", "driver is too old"),
        ("no device", "there is no GPU"),
        ("no kernel image", "no kernel image for this GPU"),
    ],
)
def test_a_device_that_cannot_run_the_kernels_says_why(device, fault, cause, is_first_use):
    number = next(UNUSED_GPUS)
    if not is_first_use:
        run(device.reset(number=number), CASE)
    with pytest.raises(_binding.Unavailable, match=cause):
        run(device.reset(fault=fault, number=number), CASE)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_it_covers_rows_that_take_several_warps(device, dtype):
    with pytest.raises(RuntimeError, match="self check"):
        run(
            device.reset(fault="no row barrier", number=next(UNUSED_GPUS)),
            example("rnnt").astype(dtype),
        )


def test_preparing_runs_the_check_and_finds_obstacles_even_in_a_capture(device):
    with pytest.raises(RuntimeError, match="self check"):
        _binding.prepare_gpu(device.reset(fault="wrong shuffle", number=next(UNUSED_GPUS)).stream)
    with pytest.raises(_binding.Unavailable, match="no kernel image"):
        _binding.prepare_gpu(device.reset(fault="no kernel image", is_capturing=True).stream)
