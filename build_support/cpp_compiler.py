"""The machine's own C++ compiler if it will do, and otherwise the clang in PyPI's Zig."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

FROM_PYPI = ["ziglang==0.17.*", "ninja>=1.11"]

_ROOT = Path(__file__).resolve().parents[1]
_C_AND_CPP = (("cc", "c++"), ("gcc", "g++"), ("clang", "clang++"))
_TRIAL = '#include <optional>\n#include "cpu/simd/exp.h"\nint main() {}\n'


@functools.cache
def own() -> dict[str, str] | None:
    """The variables that name it to CMake, or None if the machine has none that will do."""
    if os.environ.get("ALIGNLOSS_TARGET"):
        return None
    if named := os.environ.get("CXX"):
        return {"CXX": named}
    # MSVC lacks the kernels' vector extensions, and GCC there misaligns wide vectors on the stack.
    pairs = () if sys.platform == "win32" else _C_AND_CPP
    named_c = os.environ.get("CC")
    return next(({"CC": named_c or c, "CXX": cpp} for c, cpp in pairs if _will_do(cpp)), None)


@contextlib.contextmanager
def chosen() -> Iterator[None]:
    """Tells CMake of the choice, through the environment."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(
            "alignloss: this Python was installed without its headers. Add them, which on Debian "
            f"and Ubuntu is the package python3.{sys.version_info.minor}-dev, or use a wheel."
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(own() or _zig(cache))
        yield


def _will_do(compiler: str) -> bool:
    flags = ("-std=c++17", "-DALIGNLOSS_ISA=trial", f"-I{_ROOT}/src", f"-I{_ROOT}/include")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cc").write_text(_TRIAL)
        try:
            trial = subprocess.run([compiler, *flags, "trial.cc"], cwd=folder, capture_output=True)
        except OSError:
            return False
    return trial.returncode == 0


def _zig(cache: str) -> dict[str, str]:
    package = importlib.util.find_spec("ziglang")
    if not (package and package.origin):
        sys.exit(
            "alignloss: this machine has no C++17 compiler that will do. Without build isolation, "
            f"first install {' and '.join(map(repr, FROM_PYPI))}."
        )
    return {
        "ALIGNLOSS_ZIG": str(Path(package.origin).parent),
        "ALIGNLOSS_TARGET": os.environ.get("ALIGNLOSS_TARGET") or _this_system(),
        "CMAKE_TOOLCHAIN_FILE": str(_ROOT / "cmake/zig.cmake"),
        "CMAKE_GENERATOR": "Ninja",
        # Otherwise it leaves hundreds of megabytes in the user's home.
        "ZIG_GLOBAL_CACHE_DIR": os.environ.get("ZIG_GLOBAL_CACHE_DIR", cache),
    }


def _this_system() -> str:
    """Named in full, or Zig would use every instruction of this CPU, also in the baseline."""
    if sys.platform == "win32":  # An emulated Python reports the real processor as its machine.
        return f"{'aarch64' if 'arm64' in sysconfig.get_platform() else 'x86_64'}-windows-gnu"
    processor = platform.machine().replace("arm64", "aarch64")
    if sys.platform == "darwin":
        return f"{processor}-macos.11.0"
    return f"{processor}-linux-{'gnu.2.17' if platform.libc_ver()[0] == 'glibc' else 'musl'}"
