"""`python -m alignloss run`. ../toolkits starts ESPnet with it."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, sys
assert "torch" not in sys.modules
import torch

def is_installed(_=None):
    scores, targets = torch.zeros(1, 1, 2, requires_grad=True), torch.tensor([[1]])
    return "FastRoute" in torch.nn.CTCLoss()(scores, targets, [1], [1]).grad_fn.name()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(is_installed(), *pool.map(is_installed, [0]), sys.argv[1:], sys.is_mine)
    sys.exit(3)
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "alignloss", "run", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=str)
def test_a_program_and_its_spawned_workers_are_served(tmp_path, program):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.is_mine = True")
    result = run(tmp_path, *program, "--help", "-m", "a b")
    assert (result.returncode, result.stderr) == (3, "")
    assert result.stdout == "True True ['--help', '-m', 'a b'] True\n"


def test_a_toolkit_that_cannot_be_served_is_named_and_the_program_goes_on(tmp_path):
    (tmp_path / "speechbrain.py").touch()
    (tmp_path / "train.py").write_text("import speechbrain; print('trained')")
    result = run(tmp_path, "train.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "alignloss.speechbrain.install() failed" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "it needs a script"), (["absent.py"], "No such file")]
)
def test_a_missing_program_is_named(tmp_path, arguments, message):
    result = run(tmp_path, *arguments)
    assert result.returncode == 2 and message in result.stderr
