"""`python -m alignloss check`. test_installed_frameworks.py has each framework's rows."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import devices
from alignloss import _check, _libraries
from alignloss._check import judge
from alignloss._check.routes import numpy as through_numpy
from systems import IS_LINUX


def check(status=0, **environment):
    command = [sys.executable, "-m", "alignloss", "check"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, ""), result.stdout
    assert result.stdout.endswith("Every answer is right.\n") == (status == 0)
    return result.stdout


def has_row(report, pattern):
    return re.search(f"^{pattern}$".replace(" ", " +"), report, re.M)


def driver():
    return {"LD_LIBRARY_PATH": str(Path(devices.built("cuda_shim")).with_name("driver"))}


def first_on_the_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def test_without_a_driver_it_says_so_and_checks_the_cpu(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # Does not load, and hides a real one.
    report = check(LD_LIBRARY_PATH=str(tmp_path))
    cause = "there is no NVIDIA driver" if IS_LINUX else "the CUDA backend needs Linux"
    assert f"GPU: not checked, as {cause}" in report
    is_lacking = IS_LINUX and "cuda" not in _libraries.built()
    assert ("the CUDA backend was not built" in report) == is_lacking
    assert has_row(report, r"NumPy \S+ cpu ctc rnnt tdt \de-0\d [\d.]+ ok")
    assert has_row(report, r"warp-ctc's interface cpu ctc \de-0\d [\d.]+ ok")


def test_a_driver_with_no_gpu():
    assert "no CUDA-capable device is detected" in check(CUDA_VISIBLE_DEVICES="", **driver())


@pytest.mark.skipif("cuda" not in _libraries.built(), reason="the CUDA backend was not built")
def test_a_driver_that_is_too_old_for_the_real_runtime():
    report = check(**driver())
    assert "the driver is for CUDA 10.2" in report
    assert has_row(report, "C interface cuda:0 not run: the driver is too old for this build.*")
    assert not has_row(report, "warp-ctc's interface cuda.*")


def test_one_gpu_of_each_model_is_checked_with_both_backends():
    report = check(**driver(), **devices.shim_environment())
    assert "GPU: cuda:0 is a shim;" in report
    assert has_row(report, "C interface cuda:0 ctc rnnt tdt .* ok")
    assert has_row(report, "C interface cuda:0 cuDNN ctc .* ok")
    assert has_row(report, "warp-ctc's interface cuda:0 ctc .* ok")
    assert "cuda:1" not in report


def test_a_wrong_answer_gives_status_1(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import alignloss, functools\n"
        "alignloss.rnnt_loss_and_grad = "
        "functools.partial(alignloss.rnnt_loss_and_grad, fastemit_lambda=0.001)"
    )
    report = check(status=1, **first_on_the_path(tmp_path))
    assert has_row(report, "NumPy .* WRONG: rnnt's gradient at T=20, N=3, C=28, L=35")


def test_a_crash_fails_and_a_framework_that_does_not_load_is_passed_over(tmp_path):
    (tmp_path / "mxnet.py").write_text("raise AttributeError('it needs an older NumPy')")
    report = check(**first_on_the_path(tmp_path))
    assert has_row(report, "mxnet not run: AttributeError: it needs an older NumPy")
    (tmp_path / "jax.py").write_text("import os; os.write(2, b'last words'); os._exit(7)")
    report = check(status=1, **first_on_the_path(tmp_path))
    assert has_row(report, "jax FAILED with status 7: last words")
    assert has_row(report, "mxnet not run.*")


@pytest.mark.parametrize("is_on_the_path", [False, True])
def test_a_folder_of_a_framework_s_name_is_no_framework(tmp_path, monkeypatch, is_on_the_path):
    for name in _check.FRAMEWORKS:
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    report = check(**first_on_the_path(tmp_path) if is_on_the_path else {})
    assert not has_row(report, "(torch|jax|tensorflow|mindspore|mxnet) .*")


@pytest.mark.parametrize("start", [["-m", "alignloss"], ["../command.py"]], ids=["-m", "command"])
def test_a_project_s_own_modules_are_not_run(tmp_path, start):
    (tmp_path / "command.py").write_text("from alignloss.__main__ import main; main()")
    (tmp_path / "project/torch").mkdir(parents=True)
    # The command itself has no current folder on its path, so there even NumPy's name is free.
    for file in ("torch/__init__.py", "jax.py", *["numpy.py"] * (start[0] != "-m")):
        (tmp_path / "project" / file).write_text("open('ran', 'w')")
    subprocess.run([sys.executable, *start, "check"], cwd=tmp_path / "project", check=True)
    assert not (tmp_path / "project/ran").exists()


@pytest.mark.skipif(IS_LINUX, reason="Linux can have every hook")
def test_a_framework_whose_hook_needs_linux_is_passed_over(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    report = check(**first_on_the_path(tmp_path))
    assert has_row(report, "tensorflow not run: .* is built on Linux only")


def test_a_front_end_of_ours_that_does_not_load_fails(tmp_path):
    (tmp_path / "mxnet.py").touch()
    report = check(status=1, **first_on_the_path(tmp_path))
    assert has_row(report, "mxnet FAILED: our front end does not load: .*")


@pytest.mark.parametrize("fault", [np.nan, 1e-3])
@pytest.mark.parametrize("output", ["loss", "gradient"])
def test_one_wrong_number_is_caught(output, fault):
    def fetch(case, loss, gradient):
        {"loss": loss, "gradient": gradient}[output].flat[-1] += fault
        return loss, gradient

    (route,) = through_numpy.routes([])
    row = judge.judge(dataclasses.replace(route, kinds=("ctc",), fetch=fetch))
    assert row.has_failed
    assert row.result.startswith(f"WRONG: ctc's {output}")


def test_an_unknown_command_is_refused():
    result = subprocess.run([sys.executable, "-m", "alignloss", "chek"], capture_output=True)
    assert result.returncode == 2
    assert b"invalid choice: 'chek'" in result.stderr
