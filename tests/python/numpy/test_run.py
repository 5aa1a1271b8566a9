"""What `alignloss run` starts, and how it passes on the exit status.

../torch/test_run.py has what it says of losses.
"""

import os
import subprocess
import sys
import zipapp

import pytest

from running import COMMAND, NOTHING, lines_of, run
from systems import IS_WINDOWS, needs_posix

SHOW = "import sys; print('_alignloss_watcher' in sys.modules, sys.argv[1:])"
SHELL_COMMANDS = (["./run.sh"], ["bare.sh"], ["bash", "run.sh"], ["binary", "trainer"])


@pytest.fixture
def programs(tmp_path):
    shell = f'"{sys.executable}" train.py "$@"\n'
    files = {
        "train.py": SHOW,
        "folder/__main__.py": SHOW,
        "no_suffix": SHOW,
        "python_script": f"#!/absent/python3\n{SHOW}",
        "run.sh": f"#!/usr/bin/env bash\n{shell}",
        "bare.sh": shell,
        "bin/trainer": f"#!/bin/sh\n{shell}",
        "bin/trainer.bat": "@python train.py %*\n",
        "trainer/data": "A folder that has a program's name.",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    (tmp_path / "bin/trainer").chmod(0o755)
    if not IS_WINDOWS:
        (tmp_path / "binary").symlink_to("/usr/bin/env")
    zipapp.create_archive(tmp_path / "folder", tmp_path / "app.zip")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        *(["train.py"], ["-m", "train"], ["-c", SHOW], ["-u", "train.py"], ["--", "train.py"]),
        *(["folder"], ["app.zip"], ["no_suffix"], ["./python_script"], ["-"]),
        *(["trainer"], [sys.executable, "train.py"], ["-m", "alignloss", "run", "trainer"]),
        *([["bin/trainer.bat"]] if IS_WINDOWS else SHELL_COMMANDS),
    ],
    ids=lambda command: command[-1][:12],
)
def test_it_starts_anything_and_says_once_that_nothing_was_served(programs, command):
    path = f"{programs / 'bin'}{os.pathsep}{os.environ['PATH']}"
    result = run(programs, *command, "--help", "--quiet", "a b", input=SHOW, PATH=path)
    assert (result.returncode, result.stdout) == (0, "True ['--help', '--quiet', 'a b']\n")
    assert result.stderr == f"{NOTHING}the program imported neither PyTorch, Paddle nor MXNet.\n"


def test_a_program_of_an_environment_that_was_not_activated(tmp_path):
    result = run(tmp_path, "pytest", "--version", PATH="/usr/bin/absent")
    assert (result.returncode, result.stdout) == (0, f"pytest {pytest.__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "it needs a script"),
        (["--strict", "-m"], 2, "it needs a script"),
        (["--strcit", "train.py"], 2, "--strcit is none of its flags"),
        (["absent.py"], 2, "No such file"),
        (["absent"], 127, "cannot start absent: "),
        *[(["./trainer"], 126, "cannot start ./trainer: Permission denied")] * (not IS_WINDOWS),
    ],
)
def test_what_cannot_start_is_named(programs, arguments, status, message):
    result = run(programs, *arguments)
    assert result.returncode == status and message in result.stderr
    assert NOTHING not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "given", "status", "count"),
    [([], 3, 3, 1), (["--quiet"], 0, 0, 0), (["--strict"], 0, 1, 1), (["--strict"], 3, 3, 1)],
)
def test_the_status_passes_through_unless_strict_fails_the_run(
    tmp_path, flags, given, status, count
):
    child = "subprocess.run([sys.executable, '-c', 'pass'])"
    result = run(tmp_path, *flags, "-c", f"import subprocess, sys; {child}; {child}; exit({given})")
    assert (result.returncode, len(result.stderr.splitlines())) == (status, count)


def test_a_run_that_outlives_its_temporary_files_does_not_fail(tmp_path):
    code = "import glob, shutil; shutil.rmtree(*glob.glob('alignloss-run-*'))"
    result = run(tmp_path, "--strict", "-c", code, TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")


def test_only_the_first_rank_speaks_if_each_has_its_own_run(tmp_path):
    assert len(lines_of(run(tmp_path, "-c", "pass", SLURM_PROCID="0"))) == 1
    assert not lines_of(run(tmp_path, "-c", "pass", SLURM_PROCID="1"))


@needs_posix("sh")
def test_it_says_why_no_python_was_reached(tmp_path):
    result = run(tmp_path, "sh", "-c", f'PYTHONPATH=. "{sys.executable}" -c pass')
    assert f"{NOTHING}no Python process ran our start-up file" in result.stderr

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "torch.py").touch()
    script = 'PYTHONPATH="${PYTHONPATH%%:*}" other/bin/python -c "import torch"'
    result = run(tmp_path, "sh", "-c", script)
    assert result.returncode == 0
    assert (
        result.stderr == f"{NOTHING}alignloss is not installed for {tmp_path}/other/bin/python.\n"
    )


def test_the_users_sitecustomize_runs_once_and_nothing_is_imported_early(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import sys; print({'numpy', 'alignloss'} & set(sys.modules))"
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    result = run(tmp_path, "-m", "alignloss", "run", "-c", code, PYTHONPATH=path)
    assert result.stdout.split() == ["mine"] * 3 + ["set()"]


@needs_posix("numbered open files")
def test_open_files_pass_through(tmp_path):
    script = f'"{sys.executable}" -m alignloss run -c "print(open(9).read())" 9<<<data'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == "data"


def test_a_toolkit_that_cannot_be_served_is_named_and_the_program_goes_on(tmp_path):
    (tmp_path / "mxnet.py").touch()
    program = ["-c", "import mxnet; print('trained')"]
    result = run(tmp_path, *program)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "alignloss.mxnet.install() failed" in lines_of(result)[0]
    result = run(tmp_path, "--strict", *program)
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize(("family", "is_tried"), [("auto", False), ("hubert", True)])
def test_transformers_is_served_only_once_a_speech_model_is_imported(tmp_path, family, is_tried):
    file = tmp_path / f"transformers/models/{family}/modeling_{family}.py"
    file.parent.mkdir(parents=True)
    file.write_text("class ModelForCTC: pass")
    (tmp_path / "transformers/__init__.py").touch()
    result = run(tmp_path, "-c", f"import transformers.models.{family}.modeling_{family}")
    assert ("alignloss.transformers.install() failed" in result.stderr) == is_tried


@pytest.mark.parametrize(
    ("program", "is_told"),
    [
        ("import k2", True),
        ("import sys; sys.path.append('built'); import k2", True),
        ("try: import k2\nexcept ImportError: exit(1)", True),
        ("try: import k2\nexcept ImportError: pass", False),
        ("import lhotse; exit(1)", False),
        ("import importlib.util; importlib.util.find_spec('k2'); exit(1)", False),
    ],
)
def test_a_program_that_fails_for_want_of_k2_is_told_of_the_flag(tmp_path, program, is_told):
    (tmp_path / "lhotse.py").write_text("try: import k2\nexcept ImportError: pass")
    (tmp_path / "built").mkdir()
    (tmp_path / "built/k2.py").write_text("raise ImportError('built for another PyTorch')")
    assert ("alignloss run --k2" in run(tmp_path, "-c", program).stderr) == is_told


def test_the_program_ends_if_the_command_is_killed():
    code = "import time; print('started', flush=True); time.sleep(1000)"
    with subprocess.Popen([*COMMAND, "-c", code], stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "started\n"
        job.kill()
        assert job.stdout.read() == ""  # It returns once the program has let go of the pipe.


def test_a_crashs_status_passes_through(tmp_path):
    status = -1073741819 if IS_WINDOWS else 139  # An access violation.
    result = run(tmp_path, "-c", f"import os; os._exit({status})")
    assert result.returncode == status % 2**32
