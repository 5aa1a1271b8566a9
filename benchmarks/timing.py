"""The one way in which the CPU's benchmarks are timed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping


def best_milliseconds(
    steps: Mapping[str, Callable[[], object]], seconds: float, rounds: int = 3
) -> dict[str, float]:
    """Each step's least time, from at least one call a round and `seconds` of calls in all.

    The steps take turns, so that a slow spell of the machine falls on all of them.
    """
    best = dict.fromkeys(steps, math.inf)
    for _ in range(rounds):
        for name, step in steps.items():
            deadline, end = time.perf_counter() + seconds / rounds, -math.inf
            while end < deadline:
                start = time.perf_counter()
                step()
                end = time.perf_counter()
                best[name] = min(best[name], 1e3 * (end - start))
    return best
