"""The choice of a CUDA toolkit."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

Settings = dict[str, list[str] | str] | None

# PyPI has a whole nvcc only from CUDA 13 on, and 13.0 asks the least of the driver.
PYPI_TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.*"
_PYPI_CUDA = 13
_YES, _NO = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


def _asked_for_cuda(settings: Settings) -> bool | None:
    """None if the user has not said."""
    given = (settings or {}).get(
        "cmake.define.ALIGNLOSS_CUDA", os.environ.get("ALIGNLOSS_CUDA", "")
    )
    word = str(given).strip().lower()
    if word and word not in _YES + _NO:
        sys.exit(f"alignloss: ALIGNLOSS_CUDA is {given!r}, but must be 1 or 0.")
    return word in _YES if word else None


def _driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _suits_the_driver(toolkit_cuda: int) -> bool:
    driver_cuda = _driver_cuda()
    return not driver_cuda or driver_cuda >= toolkit_cuda


def requires(settings: Settings) -> list[str]:
    asked = _asked_for_cuda(settings)
    is_wanted = bool(_driver_cuda()) and _suits_the_driver(_PYPI_CUDA) if asked is None else asked
    is_on_pypi = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return [PYPI_TOOLKIT] if is_wanted and is_on_pypi and not os.environ.get("CUDACXX") else []


def _toolkit_cuda(compiler: str) -> int:
    """0 if it does not say, which CMake then reports."""
    banner = subprocess.getoutput(shlex.join([compiler, "--version"]))
    return int(found[1]) if (found := re.search(r"release (\d+)", banner)) else 0


def _say_the_driver_is_too_old(consequence: str) -> None:
    cuda = _driver_cuda()
    _say(
        f"alignloss: this machine's NVIDIA driver runs CUDA {cuda} at most, {consequence}. To use "
        f"the GPU, update the driver to 580 or later, or install a CUDA {cuda} toolkit and name "
        "its nvcc in CUDACXX, or use a release wheel, which needs driver 525."
    )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    # pip hides what a successful build prints.
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        print(message, file=terminal)


def _compilers() -> list[str]:
    """The machine's own come first, as they are the likelier to suit its driver."""
    if os.environ.get("CUDACXX"):
        return [os.environ["CUDACXX"]]
    places = ["nvcc", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")]
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        places.append(str(package.locate_file("nvidia/cu13/bin/nvcc")))
    found = (shutil.which(str(place)) for place in places)
    return list({os.path.realpath(path): path for path in found if path}.values())


def build_with_one(build: Callable[[], str], settings: Settings) -> str:
    """Only the whole build can show that a toolkit works, so each gets a turn at it."""
    asked = _asked_for_cuda(settings)
    compilers = [] if asked is False else _compilers()
    too_new = [x for x in compilers if not _suits_the_driver(_toolkit_cuda(x))]
    # One that is too new is used only on request, as the build may be meant for another machine.
    is_requested = asked or os.environ.get("CUDACXX")
    compilers = [x for x in compilers if x not in too_new] + (too_new if is_requested else [])
    for compiler in compilers:
        os.environ.update(ALIGNLOSS_CUDA="1", CUDACXX=compiler)
        try:
            wheel = build()
        except SystemExit:
            print(f"alignloss: the build with {compiler} failed.", file=sys.stderr, flush=True)
            # A build folder that is kept would remember that compiler.
            os.environ["CMAKE_ARGS"] = f"{os.environ.get('CMAKE_ARGS', '')} --fresh"
        else:
            if compiler in too_new:
                _say_the_driver_is_too_old(f"and cannot run what {compiler} has built")
            return wheel
    if asked:
        _refuse(_why_not(compilers))
    if asked is None and not _suits_the_driver(_PYPI_CUDA):
        _say_the_driver_is_too_old("and no toolkit for it was found, so only the CPU will work")
    print("alignloss: building without the CUDA backend.", file=sys.stderr, flush=True)
    os.environ["ALIGNLOSS_CUDA"] = "0"
    return build()


def build_without_a_host_compiler(build: Callable[[], str], settings: Settings) -> str:
    """nvcc does not work with Zig."""
    need = "nvcc needs g++ on the machine" if sys.platform == "linux" else "it needs Linux"
    if asked := _asked_for_cuda(settings):
        _refuse(need)
    if asked is None and _driver_cuda():
        _say(f"alignloss: only the CPU will work, as {need}. A release wheel needs no compiler.")
    os.environ["ALIGNLOSS_CUDA"] = "0"
    return build()


def _refuse(cause: str) -> NoReturn:
    sys.exit(
        f"alignloss: CUDA was asked for, but {cause}. ALIGNLOSS_CUDA=0 installs everything else."
    )


def _why_not(compilers: list[str]) -> str:
    if compilers:
        return f"the build failed with {' and with '.join(compilers)}, for the reasons above"
    if sys.platform != "linux":
        return "it needs Linux"
    return f"no nvcc was found. Without build isolation, first install '{PYPI_TOOLKIT}'"
