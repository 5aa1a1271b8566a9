"""A process keeps one instruction set, so each of the others gets a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from alignloss import _binding

WORST_FIRST = ["baseline", "avx2", "avx512"]


@pytest.mark.parametrize(
    "name", [name for name in WORST_FIRST if name != _binding.instruction_set()]
)
def test_kernels_on(name, monkeypatch):
    monkeypatch.setenv("ALIGNLOSS_ISA", name)
    report = subprocess.run([sys.executable, "-m", "alignloss"], capture_output=True, text=True)
    if (
        WORST_FIRST.index(name) > WORST_FIRST.index(_binding.instruction_set())
        and report.returncode
    ):
        pytest.skip(report.stderr.strip())
    assert f"instruction set: {name}" in report.stdout
    subjects = ("kernels", "accuracy", "kernel_options", "cpu_kernels", "align", "best_paths")
    files = [Path(__file__).with_name(f"test_{subject}.py") for subject in subjects]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not shim", *files]
    assert subprocess.run(command).returncode == 0
