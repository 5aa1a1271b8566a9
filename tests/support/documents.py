"""The examples in the manual and in docstrings. Each framework's tests run those that import it."""

import contextlib
import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# What an example imports first. Each has a test that asks for its programs.
FIRST_IMPORTS = ("numpy", "torch", "mxnet", "jax", "tensorflow", "keras", "mindspore")


def blocks(language):
    for page in PAGES:
        for block in re.findall(
            rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
        ):
            yield page.name, block


def programs(first_import):
    """The programs that start by importing that module."""
    found = [
        pytest.param(block, id=page)
        for page, block in blocks("python")
        if block.split()[:2] == ["import", first_import]
    ]
    assert found
    return found


def run(program, folder):
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)


def public_names(*modules):
    """Their functions, and the classes that can be called in their place."""
    found = {
        f"{module}.{name}": getattr(imported, name)
        for module in modules
        for imported in [importlib.import_module(module)]
        for name in imported.__all__
    }
    return [
        pytest.param(value, id=name)
        for name, value in found.items()
        if inspect.isfunction(value) or (inspect.isclass(value) and re.search("Loss|CTC", name))
    ]


def run_docstring(function, folder):
    test = doctest.DocTestParser().get_doctest(function.__doc__, {}, function.__name__, None, 0)
    with contextlib.chdir(folder):
        failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
