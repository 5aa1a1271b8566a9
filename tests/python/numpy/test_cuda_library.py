"""The library that nvcc built, as far as it runs with no GPU."""

import os
import shutil
import subprocess
import sys

import pytest

from alignloss import _libraries
from systems import IS_LINUX

WITHOUT_A_GPU = """
import alignloss, conformance, devices, numpy as np

problem = devices.empty_problem(shape=(1, 0, 2))
try:
    memory = np.empty(problem.workspace_size(), np.uint8)
    problem.compute(
        3, workspace=memory.ctypes.data, workspace_bytes=len(memory), loss=memory.ctypes.data
    )
except RuntimeError as error:
    print(error)
case = conformance.tensorflow_fixture()
case.check(*case.run(alignloss))
"""


def run_without_a_gpu(**environment):
    return subprocess.check_output(
        [sys.executable, "-c", WITHOUT_A_GPU],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        text=True,
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
def test_it_loads_without_a_gpu_and_says_why_it_cannot_run():
    assert "cuda" in _libraries.built()
    message = run_without_a_gpu()
    assert "CUDA driver version is insufficient" in message or "no CUDA-capable device" in message


def test_a_build_without_it_says_how_to_get_it():
    advice = "ALIGNLOSS_CUDA=1" if IS_LINUX else "it needs Linux"
    assert advice in run_without_a_gpu(ALIGNLOSS_CUDA_LIBRARY="missing.so")
