"""Inputs past the limits, which take no memory themselves, and a guard against copies of them."""

import contextlib
from pathlib import Path

from systems import IS_LINUX

TOO_MANY = 2**30 + 1


@contextlib.contextmanager
def little_memory():
    """An allocation of a gigabyte fails, whatever the machine has. Only Linux can cap it."""
    if not IS_LINUX:
        yield
        return
    import resource

    in_use = (
        int(Path("/proc/self/statm").read_text(encoding="utf-8").split()[0])
        * resource.getpagesize()
    )
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
