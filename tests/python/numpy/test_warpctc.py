import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import blank_labels
import conformance
import devices
from alignloss import paths
from systems import HAS_CC, needs_cc

ROOT = Path(__file__).parents[3]
CPU, GPU = 0, 1
INVALID_VALUE, EXECUTION_FAILED = 2, 3
CASE = conformance.random_case("ctc", 9, 150, 29, 40, ragged=True, blank=3)


class Options(ctypes.Structure):
    _fields_ = (("loc", ctypes.c_int), ("stream", ctypes.c_void_p), ("blank", ctypes.c_int))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Linked against another libwarpctc, one that does nothing."""
    if not HAS_CC:
        pytest.skip(needs_cc.kwargs["reason"])
    folder = tmp_path_factory.mktemp("warpctc")
    names = ["get_workspace_size", "compute_ctc_loss"]
    names += [f"{name}_double" for name in names] + ["ctcGetStatusString"]
    (folder / "other.c").write_text("".join(f"int {name}(void) {{ return 4; }}" for name in names))
    source, headers = ROOT / "tests/cpp/hooks/warpctc_program.c", ROOT / "src/operator/warpctc"
    for arguments in (
        ["-shared", "other.c", "-o", "libwarpctc.so"],
        [source, f"-I{headers}", f"-I{paths.header().parent}", "-L.", "-lwarpctc", "-o", "program"],
    ):
        subprocess.run(["cc", "-fPIC", "-Wall", "-Werror", *arguments], cwd=folder, check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def shim_environment():
    shim = Path(devices.built("cuda_shim"))
    driver = shim.with_name("driver") / "libcuda.so.1"
    return devices.shim_environment() | {"LD_PRELOAD": f"{shim} {driver}"}


@pytest.fixture(params=[CPU, GPU], ids=["cpu", "shim"])
def device(request):
    """A location for `ctcOptions`, and the environment that provides it."""
    return request.param, request.getfixturevalue("shim_environment") if request.param else {}


def launch(program, case, device=(CPU, {}), threads=0, gradients=True, calls=1):
    location, environment = device
    scores = case.scores.swapaxes(0, 1)[: max(case.input_lengths)]
    labels = np.concatenate(case.target_list)
    request = [
        location,
        threads,
        case.blank,
        scores.itemsize,
        gradients,
        *scores.shape,
        len(labels),
        calls,
    ]
    integers = np.concatenate([request, case.input_lengths, case.target_lengths, labels])
    return subprocess.run(
        [program],
        input=integers.astype(np.int32).tobytes() + scores.tobytes(),
        env=os.environ | {"LD_LIBRARY_PATH": str(paths.warpctc_library().parent)} | environment,
        capture_output=True,
    )


def run(program, case, *arguments, **options):
    result = launch(program, case, *arguments, **options)
    assert result.returncode == 0, result.stderr
    samples, frames, classes = case.scores.shape
    costs, gradient = np.split(np.frombuffer(result.stdout, case.scores.dtype), [samples])
    gradient = gradient.reshape(-1, samples, classes).swapaxes(0, 1)
    return costs, np.pad(gradient, [(0, 0), (0, frames - gradient.shape[1]), (0, 0)])


@pytest.mark.parametrize("case", conformance.cases("ctc", from_logits=True), ids=str)
def test_conformance(program, device, case):
    case.check(*run(program, case, device))


def test_double(program, device):
    case = CASE.astype(np.float64)
    case.check(*run(program, case, device))


def test_costs_alone(program, device):
    CASE.check(run(program, CASE, device, gradients=False)[0])


def test_threads_may_change_after_the_workspace_is_sized(program):
    np.testing.assert_equal(run(program, CASE, threads=8), run(program, CASE, threads=1))


# A length that is too long cannot be seen, as the lengths are all that give the arrays' sizes.
@pytest.mark.parametrize(
    "case", [c for c in blank_labels.BAD_CASES if "length past" not in c.name], ids=str
)
def test_bad_input_is_an_invalid_value_that_names_its_cause(program, device, case):
    result = launch(program, case, device)
    assert result.returncode == INVALID_VALUE
    assert re.match(rf"invalid value: \w+: {case.error}", result.stderr.decode())


@pytest.mark.parametrize("blank", [0, 3])
def test_a_blank_label_is_accepted(program, device, blank):
    case = blank_labels.case(blank)
    case.check(*run(program, case, device))


def test_blank_labels_get_one_warning(program):
    assert not launch(program, CASE).stderr
    (line,) = launch(program, blank_labels.case(3), calls=2).stderr.decode().splitlines()
    assert re.match(blank_labels.WARNING, line)


def test_bad_options(program):
    assert b"invalid value: options.loc is 2" in launch(program, CASE, (2, {})).stderr
    assert b"invalid value: blank is 29" in launch(program, CASE.replace(blank=29)).stderr


def test_gpu_without_the_cuda_backend(program):
    result = launch(program, CASE, (GPU, {"ALIGNLOSS_CUDA_LIBRARY": "absent.so"}))
    assert result.returncode == EXECUTION_FAILED
    assert b"the CUDA backend is missing" in result.stderr


def test_a_gpu_workspace_sized_for_the_longest_batch_serves_shorter_ones():
    devices.shim()
    library = ctypes.CDLL(str(paths.warpctc_library()))

    def size(frames, labels):
        lengths, result = [(ctypes.c_int * 2)(n, n) for n in (labels, frames)], ctypes.c_size_t()
        assert library.get_workspace_size(*lengths, 29, 2, Options(GPU), ctypes.byref(result)) == 0
        return result.value

    lengths = sorted({max(2**power + step, 0) for power in range(14) for step in (-2, -1, 0, 1)})
    sizes = np.array([[size(frames, labels) for labels in lengths] for frames in lengths])
    assert (np.diff(sizes, axis=0) >= 0).all()
    assert (np.diff(sizes, axis=1) >= 0).all()


def test_version_statuses_and_null_pointers():
    library = ctypes.CDLL(str(paths.warpctc_library()))
    library.ctcGetStatusString.restype = ctypes.c_char_p
    assert library.get_warpctc_version() == 2
    assert library.ctcGetStatusString(0) == b"no error"
    assert library.ctcGetStatusString(-1) == library.ctcGetStatusString(4) == b"unknown error"

    one, costs = (ctypes.c_int * 1)(1), (ctypes.c_float * 1)()
    valid = [(ctypes.c_float * 2)(), None, one, one, one, 2, 1, costs, (ctypes.c_char * 64)()]
    for position in (0, 2, 3, 4, 7, 8):
        arguments = [None if i == position else value for i, value in enumerate(valid)]
        assert library.compute_ctc_loss(*arguments, Options()) == INVALID_VALUE
        assert b"is NULL" in library.ctcGetStatusString(INVALID_VALUE)
    assert library.get_workspace_size(one, one, 2, 1, Options(), None) == INVALID_VALUE
    assert library.compute_ctc_loss(*valid, Options()) == 0
    assert costs[0] == pytest.approx(np.log(2))
    assert library.ctcGetStatusString(INVALID_VALUE) == b"invalid value"
