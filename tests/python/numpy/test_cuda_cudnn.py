"""The cuDNN backend and its dispatch, against the double in tests/cpp/cuda and the real header."""

import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import conformance
import devices
from alignloss import _binding
from alignloss._binding import GATHER, LATTICE, SCATTER
from conformance import make_case, random_case
from devices import Call, assert_same_bits, run

ROOT = Path(__file__).parents[3]
CASE = random_case("ctc", 3, 21, 7, 6, ragged=True)


class Double:
    """The double's variables, as attributes."""

    def _variable(self, name):
        kind = {"version": ctypes.c_size_t, "surcharge": ctypes.c_float}.get(name, ctypes.c_int)
        return kind.in_dll(ctypes.CDLL(devices.built("cudnn_double")), f"cudnn_double_{name}")

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value


@pytest.fixture
def device():
    return devices.shim().reset()


@pytest.fixture(autouse=True)
def cudnn(device):
    double = Double()
    double.version = 92400
    double.mischief = double.status = double.surcharge = 0
    run(device, CASE, backend="cudnn")  # The first use calls it for the self check too.
    double.calls = 0
    yield double
    assert double.descriptors == 0
    assert double.handles <= 1


def check(case, loss, gradient, weights=1.0):
    """Holds a result to the accuracy of float32 log space, whose error grows with the loss."""
    want_loss, want_gradient = case.expected
    largest = np.nan_to_num(want_loss, posinf=0).clip(0, 1e4).max(initial=0)
    slack = 2e-5 + 2.0**-23 * largest * case.scores.shape[1] ** 0.5
    np.testing.assert_allclose(loss, want_loss, 1e-6, slack)
    np.testing.assert_allclose(gradient, (want_gradient.T * weights).T, 0, slack * np.max(weights))
    assert (gradient[~case.used] == 0).all()


def choose(device, case, **options):
    return Call(device, case, backend="cudnn", **options).problem().choose_backend()


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_conformance(device, cudnn, case):
    check(case, *run(device, case, backend="cudnn"))
    assert cudnn.calls == (choose(device, case)[0] == "cudnn")


@pytest.mark.parametrize("steps", [(), (GATHER | LATTICE, SCATTER), (GATHER, LATTICE, SCATTER)])
@pytest.mark.parametrize(
    "form", [{}, {"time_major": True, "in_place": True}, {"flat": True, "integer_type": np.int32}]
)
def test_the_result_is_cudnns(device, cudnn, steps, form):
    cudnn.surcharge = 100
    weights = np.array([2, -1, 0.25])
    loss, gradient = Call(device, CASE, backend="cudnn", scale=weights, **form).run(*steps)
    check(CASE, loss - 100, gradient, weights=weights)
    assert cudnn.calls == 1


@pytest.mark.parametrize("blank", [1, 3, 6])
def test_any_blank_goes_to_cudnn(device, cudnn, blank):
    case = random_case("ctc", 3, 21, 7, 12, ragged=True, blank=blank)
    assert 0 in case.targets
    cudnn.surcharge = 100
    loss, gradient = run(device, case, backend="cudnn", allow_blank_labels=1, misalignment=1)
    check(case, loss - 100, gradient)


@pytest.mark.parametrize("deviation", [1, 4, 12])
def test_no_result_is_kept_that_is_off_by_more_than_the_limit(device, cudnn, deviation):
    case = random_case("ctc", 4, 450, 28, 100, deviation=deviation)
    _, gradient = run(device.reset("ascending"), case, backend="cudnn")
    assert cudnn.calls == 1
    assert np.abs(gradient - case.expected[1]).max() < 1e-3


@pytest.mark.parametrize(("frames", "labels"), [(150, 40), (250, 60)])
def test_sound_results_with_a_large_loss_are_kept(device, cudnn, frames, labels):
    case = random_case("ctc", 2, frames, 1024, labels)
    cudnn.surcharge = 8
    loss, gradient = run(device.reset("ascending"), case, backend="cudnn")
    check(case, loss - 8, gradient)


def test_a_map_of_rows_is_left_to_our_lattice(device, cudnn):
    loss, _ = run(device, CASE, backend="cudnn", row_nodes=np.arange(CASE.used.size))
    CASE.check(loss)
    assert cudnn.calls == 0


@pytest.mark.parametrize(
    ("version", "name"), [(7600, "7.6"), (7605, "7.6"), (8907, "8.9"), (92400, "9.24")]
)
def test_versions_that_are_used(device, cudnn, version, name):
    cudnn.version = version
    assert choose(device, CASE) == ("cudnn", f"cuDNN {name} can take this batch")
    check(CASE, *run(device, CASE, backend="cudnn"))
    assert cudnn.calls == 1


def with_lengths(frames, target):
    return make_case("lengths", "ctc", CASE.scores[:2], [[1], target], [21, frames])


@pytest.mark.parametrize(
    "case", [random_case("ctc", 1, 400, 9, 255), with_lengths(4, [1, 2, 2]), with_lengths(1, [3])]
)
def test_batches_at_the_limits_go_to_cudnn(device, cudnn, case):
    check(case, *run(device, case, backend="cudnn"))
    assert cudnn.calls == 1


@pytest.mark.parametrize(
    ("case", "options", "version", "reason"),
    [
        (CASE, {}, 0, "cuDNN was not found"),
        (CASE, {}, 7501, "cuDNN 7.5 is older than 7.6"),
        (random_case("rnnt", 1, 4, 3, 2), {}, 92400, "no RNN-T"),
        (CASE, {"kind": _binding.CTC_UNMERGED}, 92400, "merges repeated labels"),
        (CASE.astype(np.float16), {}, 92400, "only float32"),
        (CASE.astype(np.float64), {}, 92400, "only float32"),
        (CASE.replace(from_logits=False), {}, 92400, "only logits"),
        (with_lengths(21, [2, 0]), {"allow_blank_labels": 1}, 92400, "sample 1 has the blank"),
        (with_lengths(21, [2, 9]), {"wildcard": 9}, 92400, "or a wildcard"),
        (CASE, {"on_device": True}, 92400, "on the host"),
        (random_case("ctc", 0, 9, 5, 2), {}, 92400, "the batch is empty"),
        (with_lengths(21, []), {}, 92400, "sample 1 has 0 labels"),
        (random_case("ctc", 1, 400, 9, 256), {}, 92400, "sample 0 has 256 labels"),
        (random_case("ctc", 1, 500, 28, 9), {}, 92400, "500 frames of 28 classes, over which"),
        (with_lengths(3, [1, 2, 2]), {}, 92400, "sample 1 needs 4 frames, but has 3"),
        (with_lengths(0, [1]), {"flat": True}, 92400, "sample 1 needs 1 frames, but has 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_falls_back_with_its_reason(device, cudnn, case, options, version, reason):
    cudnn.version = version
    backend, why = choose(device, case, **options)
    assert backend == "native"
    assert reason in why
    assert_same_bits(run(device, case, backend="cudnn", **options), run(device, case, **options))
    assert cudnn.calls == 0


def test_too_many_scores_for_cudnn(device):
    problem = Call(device, CASE, backend="cudnn").problem(shape=(3, 2**10, 2**20))
    assert problem.choose_backend() == ("native", "cuDNN takes fewer than 2^31 scores")


def test_a_graph_capture_falls_back(device, cudnn):
    device.reset(is_capturing=True)
    assert "graph is being captured" in choose(device, CASE)[1]
    check(CASE, *run(device, CASE, backend="cudnn"))
    assert cudnn.calls == 0


def test_the_native_backend_never_calls_cudnn(device, cudnn):
    call = Call(device, CASE)
    assert call.problem().choose_backend() == ("native", "the native backend was asked for")
    CASE.check(*call.run())
    assert cudnn.calls == 0


@pytest.mark.parametrize("mischief", [1, 2, 3], ids=["NaN gradient", "inf loss", "no gradient"])
def test_a_sample_that_cudnn_gets_wrong_is_computed_again(device, cudnn, mischief):
    cudnn.mischief, cudnn.surcharge = mischief, 100
    loss, gradient = run(device, CASE, backend="cudnn")
    check(CASE, loss - [0, 100, 100], gradient)


@pytest.mark.parametrize("value", [-np.inf, -1e9, -100, np.nan, np.inf])
def test_a_sample_with_extreme_scores_is_left_to_our_lattice(device, cudnn, value):
    case = CASE.replace(scores=CASE.scores.copy())
    case.scores[0, ..., case.targets[0, 0]] = value
    cudnn.surcharge = 100
    loss, gradient = run(device, case, backend="cudnn")
    check(case, loss - [0, 100, 100], gradient)


def test_a_failure_inside_cudnn_is_reported_and_the_next_call_works(device, cudnn):
    cudnn.status = 5000
    with pytest.raises(
        RuntimeError, match="cudnnCTCLoss failed with CUDNN_STATUS_EXECUTION_FAILED"
    ):
        run(device, CASE, backend="cudnn")
    cudnn.status = 0
    check(CASE, *run(device, CASE, backend="cudnn"))


def test_bad_labels_never_reach_cudnn(device, cudnn):
    for case in conformance.bad_cases("ctc"):
        with pytest.raises(ValueError, match=case.error):
            run(device, case, backend="cudnn")
    assert cudnn.calls == 0


@pytest.fixture
def real_cudnn():
    try:
        return Path(
            importlib.metadata.distribution("nvidia-cudnn-cu13").locate_file("nvidia/cudnn")
        )
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cudnn-cu13, which holds the real header and library, is not installed")


def test_our_declarations_match_the_real_header(real_cudnn, tmp_path):
    # All that cudnn.h needs of the CUDA toolkit.
    (tmp_path / "library_types.h").write_text("#pragma once\nenum libraryPropertyType {};")
    (tmp_path / "cuda_runtime_api.h").write_text(
        "#include <stddef.h>\n"
        "typedef struct CUstream_st* cudaStream_t;\ntypedef struct CUgraph_st* cudaGraph_t;"
    )
    includes = [f"-I{path}" for path in (real_cudnn / "include", tmp_path, ROOT / "src")]
    source = ROOT / "tests/cpp/cuda/cudnn_header_check.cc"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", *includes, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def reason_in_new_process(setup="", **environment):
    code = f"""{setup}
import devices
print(devices.empty_problem(backend=1, shape=(1, 1, 2)).choose_backend()[1])"""
    environment |= {"ALIGNLOSS_CUDA_LIBRARY": devices.built("shim_backend")}
    options = {"capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, **options)
    return result.stdout + result.stderr


def test_the_real_library_is_found_once_a_framework_has_loaded_it(real_cudnn):
    path = real_cudnn / "lib/libcudnn.so.9"
    # That rule comes after the one on the version.
    assert "has 0 labels" in reason_in_new_process(f"import ctypes; ctypes.CDLL('{path}')")
    names = re.findall(r"X\((cudnn\w+)", (ROOT / "src/cuda/cudnn/api.h").read_text())
    library = ctypes.CDLL(path)
    assert names
    assert [name for name in names if not hasattr(library, name)] == []


def test_a_wrong_path_to_cudnn_is_named():
    reason = reason_in_new_process(ALIGNLOSS_CUDNN_LIBRARY="missing/libcudnn.so")
    assert "Unavailable: ALIGNLOSS_CUDNN_LIBRARY: missing/libcudnn.so" in reason
