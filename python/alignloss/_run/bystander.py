"""A process beside the program, with its signals blocked. supervisor.py says why, and asks it."""

import contextlib
import os
import shutil
import signal
import sys
import time

# A scheduler signals a job's processes one after another.
_PATIENCE_SECONDS = 0.1


def got(number: int) -> bool:
    if number not in signal.sigpending():
        time.sleep(_PATIENCE_SECONDS)
    return number in signal.sigpending() and signal.sigwait([number]) == number


def main() -> None:
    guarded: list[str] = []
    for line in sys.stdin:
        request, *rest = line.split()
        guarded = rest if request == "guard" else guarded
        with contextlib.suppress(BrokenPipeError):
            os.write(1, f"{request == 'got' and got(int(rest[0]))}\n".encode())
    if guarded:  # The supervisor ends us when the program ends, so it has been killed itself.
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(guarded[0]), signal.SIGKILL)
        shutil.rmtree(bytes.fromhex(guarded[1]), ignore_errors=True)


if __name__ == "__main__":
    main()
