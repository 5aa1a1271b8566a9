"""MXNet's GPU function, on the shim."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import alignloss.mxnet
import devices


def test_the_whole_operator_through_the_harness():
    # The harness takes over the operator for good, so it gets a process of its own.
    files = [Path(__file__).with_name(name) for name in ("gpu_cases.py", "test_mxnet.py")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env=os.environ | devices.shim_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


FALLING_THROUGH = """
import gpu_cases as gpu
for run in (gpu.run_nd, gpu.run_sym):
    served_by_us, _, served_by_cudnn = gpu.count_during(run, gpu.CASE)
    assert served_by_us == served_by_cudnn == 0
"""


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("ALIGNLOSS_CUDA_LIBRARY", "absent.so", "the CUDA backend is missing"),
        ("CUDA_SHIM_FAULT", "old driver", "driver version is insufficient"),
        ("CUDA_SHIM_FAULT", "no kernel image", "no kernel image"),
    ],
)
def test_where_our_backend_cannot_run_stock_does_with_one_warning(variable, value, cause):
    result = subprocess.run(
        [sys.executable, "-c", FALLING_THROUGH],
        cwd=Path(__file__).parent,
        env=os.environ | devices.shim_environment() | {variable: value},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (warning,) = [line for line in result.stderr.splitlines() if "alignloss: warning" in line]
    assert "MXNet's own CTCLoss runs where ours cannot" in warning
    assert cause in warning


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend is 'fast', but must be 'native' or 'cudnn'"):
        alignloss.mxnet.install(backend="fast")


def test_a_hook_built_without_cuda_warns_on_a_cuda_build(monkeypatch):
    monkeypatch.setattr(alignloss.mxnet, "_mxnet_has_cuda", lambda: True)
    cpu_only = mock.Mock(["alignloss_mxnet_set_installed", "alignloss_mxnet_set_options"])
    monkeypatch.setattr(alignloss.mxnet, "_hook", lambda: cpu_only)
    with pytest.warns(UserWarning, match="arrays on a GPU keep MXNet's own CTCLoss"):
        alignloss.mxnet.install()
