"""A program that checks and times the routes of one module: `judge NAME [GPU...]`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import math
import sys
import time
from collections.abc import Iterator

import numpy as np

from .. import _binding, _libraries
from . import FRAMEWORKS
from .cases import TIMED
from .routes import CannotRun, Route, Step
from .rows import MARK, Row

_SECONDS_TIMED = 0.1


def judge_module(name: str, gpus: list[int]) -> Iterator[Row]:
    try:
        if name in FRAMEWORKS:
            importlib.import_module(name)
    except Exception as error:  # A framework that does not load gives no wrong answer.
        yield Row(name, "", f"not run: {_summary(error)}")
        return
    try:
        module = importlib.import_module(f"{__package__}.routes.{name}")
    except _libraries.NeedsLinux as error:
        yield Row(name, "", f"not run: {error}")
        return
    except Exception as error:
        yield Row(name, "", f"FAILED: our front end does not load: {_summary(error)}")
        return
    for route in module.routes(gpus):
        try:
            yield judge(route)
        except (CannotRun, _binding.Unavailable, _libraries.NeedsLinux) as error:
            is_old = "driver version is insufficient" in str(error)
            reason = f"the driver is too old for this build ({error})" if is_old else error
            yield Row(route.through, route.device, f"not run: {reason}")
        except Exception as error:
            yield Row(route.through, route.device, f"FAILED: {_summary(error)}")


def judge(route: Route) -> Row:
    errors, wrong = [], []
    for case in (case for case in route.cases if case.kind in route.kinds):
        loss, gradient = route.fetch(case, *route.ours(case)())
        errors.append(np.abs(gradient - case.answer[1]).max())
        is_loss_right = np.allclose(loss, case.answer[0], 1e-6, route.tolerance)
        if not (is_loss_right and errors[-1] <= route.tolerance):
            wrong.append(f"{case.kind}'s {'gradient' if is_loss_right else 'loss'} at {case}")
    ours, stock = _milliseconds(route, route.ours(TIMED)), None
    if route.stock:
        with contextlib.suppress(Exception):  # Its faults are not this check's subject.
            stock = _milliseconds(route, route.stock(TIMED))
    result = f"WRONG: {wrong[0]}" if wrong else "ok"
    losses = " ".join(route.kinds)
    return Row(route.through, route.device, result, losses, float(np.max(errors)), ours, stock)


def _milliseconds(route: Route, step: Step) -> float:
    route.wait(step())
    best, deadline = math.inf, time.perf_counter() + _SECONDS_TIMED
    while (start := time.perf_counter()) < deadline or best == math.inf:
        route.wait(step())
        best = min(best, time.perf_counter() - start)
    return 1e3 * best


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


if __name__ == "__main__":
    for row in judge_module(sys.argv[1], [int(gpu) for gpu in sys.argv[2:]]):
        print(MARK + json.dumps(dataclasses.asdict(row)), flush=True)
