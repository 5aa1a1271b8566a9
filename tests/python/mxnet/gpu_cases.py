"""Importing this sends every CTCLoss in the process to the GPU function. See test_gpu.py."""

import ctypes
from unittest import mock

import mxnet as mx
import pytest

import alignloss.mxnet
import devices
from conformance import Case
from test_mxnet import CASE, LAST, run_nd, run_sym

harness = ctypes.CDLL(devices.built("mxnet_harness"))
cudnn = ctypes.CDLL(devices.built("cudnn_double"))
harness.harness_start()
with (
    mock.patch("alignloss._libraries.path", return_value=devices.built("mxnet_harness")),
    mock.patch("alignloss.mxnet._mxnet_has_cuda", return_value=True),
):
    alignloss.mxnet.install()


def run_on_the_shim(case, module, run_on_the_host=Case.run):
    if module is not alignloss:
        return run_on_the_host(case, module)
    mx.nd.waitall()
    return devices.run(devices.shim().reset(), case, backend="cudnn")


# Where test_mxnet.py expects our kernels' own bits, those are now the CUDA backend's.
Case.run = run_on_the_shim


def count_during(run, case):
    """Calls of our GPU functions, requests for workspace, and calls of cuDNN."""
    counters = [
        ctypes.c_int.in_dll(harness, "harness_gpu_calls"),
        ctypes.c_int.in_dll(harness, "harness_workspace_requests"),
        ctypes.c_int.in_dll(cudnn, "cudnn_double_calls"),
    ]
    run(case)  # A first use also calls cuDNN for the self check.
    for counter in counters:
        counter.value = 0
    case.check(*run(case))
    return [counter.value for counter in counters]


@pytest.mark.parametrize("run", [run_nd, run_sym])
@pytest.mark.parametrize(
    ("options", "case", "cudnn_calls"),
    [
        ({}, CASE, 1),
        ({}, LAST, 1),
        ({}, CASE.astype("float64"), 0),
        ({"backend": "native"}, CASE, 0),
        ({"backend": "cudnn"}, CASE, 1),
    ],
)
def test_dispatch(run, options, case, cudnn_calls):
    alignloss.mxnet.install(**options)
    assert count_during(run, case) == [2, 1, cudnn_calls]


def test_uninstall_falls_through_to_stock():
    alignloss.mxnet.uninstall()
    assert count_during(run_nd, CASE) == [0, 0, 0]
