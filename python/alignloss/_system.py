"""All that the package does differently on Linux, macOS and Windows."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import NoReturn

LIBRARY_SUFFIX = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
# The CUDA backend, and the hooks of MXNet, JAX, TensorFlow and MindSpore.
CAN_HAVE_OPTIONAL_LIBRARIES = sys.platform == "linux"

if sys.platform != "win32":
    BATCH_SUFFIXES: tuple[str, ...] = ()
    trim_heap: Callable[[int], int] | None = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def call_in_each_forked_child(function: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=function)

    def interpreter_in(first_line: list[str]) -> list[str]:
        return first_line

    def run_program(arguments: list[str], environment: dict[str, str], folder: str) -> int:
        """Its status. It gets our signals, and is killed if we are."""
        from ._run import supervisor

        return supervisor.wait_for(arguments, environment, folder)

    def end_with(status: int) -> NoReturn:
        from ._run import supervisor

        supervisor.end_with(status)

else:
    BATCH_SUFFIXES = (".bat", ".cmd")
    trim_heap = None

    def call_in_each_forked_child(function: Callable[[], None]) -> None:
        """Windows has no fork."""

    def interpreter_in(first_line: list[str]) -> list[str]:
        """There is no /bin/bash or /usr/bin/env, but the PATH may have Git's bash."""
        name, rest = os.path.basename(first_line[0]), " ".join(first_line[1:]).split()
        return rest if name == "env" and rest else [name, *rest]

    def run_program(arguments: list[str], environment: dict[str, str], folder: str) -> int:
        import shutil
        import signal
        import subprocess

        for number in (signal.SIGINT, signal.SIGBREAK):  # The console tells the program too.
            signal.signal(number, lambda *_: None)
        found = shutil.which(arguments[0]) or arguments[0]  # By itself, Windows tries only .exe.
        program = subprocess.Popen([found, *arguments[1:]], env=environment, close_fds=False)
        _kill_when_we_end(vars(program)["_handle"])
        return program.wait()

    def end_with(status: int) -> NoReturn:
        sys.exit(ctypes.c_int32(status).value)  # A crash's status has its top bit set.

    def _kill_when_we_end(process: int) -> None:
        """It joins a job that only we hold open. What it starts in turn stays outside that job."""
        kernel, extended_limits = ctypes.WinDLL("kernel32"), 9
        kill_on_close, silent_breakaway = 0x2000, 0x1000
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
        limits[4] = kill_on_close | silent_breakaway
        job = kernel.CreateJobObjectW(None, None)
        kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, int(process))
