"""`python -m alignloss check`: known answers through everything that this machine can run."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import __version__, _binding, _libraries, _system, get_num_threads
from . import driver
from .cases import TIMED
from .rows import HEADER, MARK, Row

FRAMEWORKS = ("torch", "jax", "tensorflow", "mindspore", "mxnet")
# With `-m`, Python would search the current folder first. The first argument is the path instead.
_START_JUDGE = (
    "import sys; sys.path[:] = sys.argv.pop(1).splitlines(); import runpy; "
    f"runpy.run_module('{__name__}.judge', run_name='__main__')"
)


def run() -> bool:
    """Prints the report, and returns whether every answer was right."""
    _leave_out_the_current_folder()
    gpus, about_gpus = _find_gpus()
    print(
        f"alignloss {__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}\n"
        f"CPU: {_binding.instruction_set()}, {get_num_threads()} threads\n"
        f"GPU: {about_gpus}\n\n{HEADER}",
        flush=True,
    )
    is_right = True
    for name in ("numpy", "cuda", "warpctc", *installed_frameworks()):
        if name == "cuda" and not gpus:
            continue
        rows = list(_run_apart(name, gpus))
        print(*rows, sep="\n", flush=True)
        is_right &= not any(row.has_failed for row in rows)
        if name == "cuda":  # The frameworks go on to the GPUs that our kernels ran on.
            gpus = [i for i in gpus if any(r.device == f"cuda:{i}" and r.has_run for r in rows)]
    print(
        "\nThe error is the gradient's largest, against float64.\n"
        f"The times are of CTC and its gradient from logits, at {TIMED}.\n"
        + ("Every answer is right." if is_right else "FAILED. Please report it, with this table.")
    )
    return is_right


def installed_frameworks() -> list[str]:
    """A mere folder of a framework's name can be imported too, but has no origin."""
    specs = map(importlib.util.find_spec, FRAMEWORKS)
    return [spec.name for spec in specs if spec and spec.origin]


def _leave_out_the_current_folder() -> None:
    """`python -m` puts it first, where a project's own torch/ or jax.py would hide a framework."""
    if Path(sys.path[0]).resolve() == Path.cwd() != Path(__file__).resolve().parents[2]:
        del sys.path[0]


def _find_gpus() -> tuple[list[int], str]:
    """The first GPU of each model that can be checked, and a line on them or on why none can."""
    if not _system.CAN_HAVE_OPTIONAL_LIBRARIES:
        return [], "not checked, as the CUDA backend needs Linux"
    obstacles = []
    try:
        names = driver.gpu_names()
    except driver.DriverError as error:
        obstacles.append(str(error))
    if "cuda" not in _libraries.built() and "ALIGNLOSS_CUDA_LIBRARY" not in os.environ:
        obstacles.append("the CUDA backend was not built (install again with ALIGNLOSS_CUDA=1)")
    if obstacles:
        return [], f"not checked, as {', and '.join(obstacles)}"
    gpus = sorted({names.index(name) for name in names})
    listed = ", ".join(f"cuda:{i} is {names[i]}" for i in gpus)
    return gpus, f"{listed}; the driver is for CUDA {driver.version()}"


def _run_apart(name: str, gpus: list[int]) -> Iterator[Row]:
    """In a process of its own, as frameworks clash with each other, and a crash is a finding."""
    result = subprocess.run(
        [sys.executable, "-c", _START_JUDGE, "\n".join(sys.path), name, *map(str, gpus)],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    for line in result.stdout.splitlines():
        if MARK in line:
            yield Row(**json.loads(line.partition(MARK)[2]))
    if result.returncode:
        last_words = result.stderr.strip().splitlines()[-1:]
        yield Row(name, "", ": ".join([f"FAILED with status {result.returncode}", *last_words]))
