"""How far a step raises the peak memory."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def watch_memory(device: torch.device) -> Callable[[], int]:
    """Returns a function that tells how far the peak has risen above the present, in bytes."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # Else a step could reuse freed memory, and not be charged.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before
