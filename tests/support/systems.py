"""What the tests need of the system, where Linux, macOS and Windows differ."""

import contextlib
import shutil
import signal
import sys
import threading

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_LINUX = sys.platform == "linux"


def needs_linux(what):
    return pytest.mark.skipif(not IS_LINUX, reason=f"only Linux has {what}")


def needs_posix(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {what}")


HAS_CC = IS_LINUX and shutil.which("cc") is not None
needs_cc = pytest.mark.skipif(not HAS_CC, reason="it links a C program with Linux's cc")


@contextlib.contextmanager
def ctrl_c_until_handled(times, note=lambda: True):
    """Signals merge, so the handler runs several times only if it runs during a long call.

    Each run adds `note()` to the list that this gives, and the last raises KeyboardInterrupt.
    """
    notes, is_over = [], threading.Event()

    def handler(*_):
        if not is_over.is_set():
            notes.append(note())
            if len(notes) == times:
                is_over.set()
                raise KeyboardInterrupt

    def press():
        while not is_over.wait(0.05):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    (presser := threading.Thread(target=press)).start()
    try:
        yield notes
    finally:
        is_over.set()
        presser.join()
        signal.signal(signal.SIGINT, before)
