"""Inputs past the limits, which take no memory themselves, and a guard against copies of them."""

import contextlib
import resource
from pathlib import Path

TOO_MANY = 2**30 + 1


@contextlib.contextmanager
def little_memory():
    """An allocation of a gigabyte fails, whatever the machine has."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
