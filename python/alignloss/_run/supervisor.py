"""Waits for a program, so that whoever started us deals with it as if we were not there.

A signal that is sent to us alone is passed on. One that is sent to the whole job, as by Ctrl-C,
`timeout` or Slurm, has reached the program already, and a second copy would cut short the
checkpoint that the first began. Nothing in a signal tells the two apart, so a bystander process
does: if it got the signal too, the whole job did.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

# These cannot be caught, concern only the process that gets them, or must stop us for the shell.
_OUR_OWN = ("KILL", "STOP", "SEGV", "BUS", "FPE", "ILL", "PIPE", "XFSZ", "TSTP", "TTIN", "TTOU")
_WATCHED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OUR_OWN}


def wait_for(arguments: list[str], environment: dict[str, str], folder: str) -> int:
    """The program's status, negative for a signal. If we are killed, it and `folder` go too."""
    arrivals, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)
    ignored = {x for x in _WATCHED - {signal.SIGCHLD} if signal.getsignal(x) == signal.SIG_IGN}
    _catch(_WATCHED - ignored)
    with _start_bystander(arguments) as bystander, contextlib.ExitStack() as stack:
        stack.callback(bystander.kill)
        # It inherits every open file that we did, and under `nohup` goes on ignoring a hang-up.
        # It names itself before it starts, as we may be killed before we could.
        program = subprocess.Popen(
            arguments,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: _ask(bystander, f"guard {os.getpid()} {os.fsencode(folder).hex()}"),
        )
        _catch(ignored)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)
        while program.poll() is None:
            number = os.read(arrivals, 1)[0]
            if number != signal.SIGCHLD and not _has_reached(program, bystander, number):
                program.send_signal(number)
    return program.returncode


def end_with(status: int) -> NoReturn:
    """A program that a signal ended ends us the same way, as shells and schedulers look at that."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # A container's first process survives that.


def _catch(numbers: Iterable[int]) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: None)  # The wake-up pipe has its number.


def _start_bystander(arguments: list[str]) -> subprocess.Popen[bytes]:
    """It has the program's words and not ours, so that `pkill -f` finds both or neither."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    try:
        return subprocess.Popen(
            [sys.executable, "-IS", "bystander.py", *arguments],
            cwd=Path(__file__).parent,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _has_reached(
    program: subprocess.Popen[bytes], bystander: subprocess.Popen[bytes], number: int
) -> bool:
    is_for_all = _ask(bystander, f"got {number}")
    return is_for_all and os.getpgid(program.pid) == os.getpgrp()


def _ask(bystander: subprocess.Popen[bytes], request: str) -> bool:
    assert bystander.stdin and bystander.stdout
    try:
        bystander.stdin.write(f"{request}\n".encode())
    except BrokenPipeError:
        return False
    return bystander.stdout.readline() == b"True\n"
