"""Options that need a check before the core sees them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import Any

from .._binding import RNNT, TDT

Steps = Sequence[tuple[int, int]]

_MOST_DURATIONS, _MOST_ARCS = 32, 64


def wildcard_options(
    wildcard: int | None, log_prob: float, error: type[Exception] = ValueError
) -> dict[str, Any]:
    if wildcard is None:
        return {}
    if wildcard == 0:  # The core would take it for none.
        raise error("wildcard is 0, but must not be less than the number of classes")
    return {"wildcard": wildcard, "wildcard_log_prob": log_prob}


def as_durations(durations: Any, error: type[Exception] = ValueError) -> list[int]:
    return _short_list("durations", durations, _MOST_DURATIONS, "whole numbers", error)


def transducer_kind(
    durations: Any, error: type[Exception] = ValueError
) -> tuple[int, dict[str, Any]]:
    """The kind of loss, and its options."""
    return (RNNT, {}) if durations is None else (TDT, {"durations": as_durations(durations, error)})


def flat_steps(steps: Steps, arcs: int, error: type[Exception] = ValueError) -> list[int]:
    if arcs > _MOST_ARCS:
        raise error(f"a node has {arcs} arcs, but may have {_MOST_ARCS}")
    pairs = _short_list("steps", steps, _MOST_ARCS, "pairs (frames, labels)", error)
    try:
        flat = [number for frames, labels in pairs for number in (frames, labels)]
    except (TypeError, ValueError):
        raise error(f"steps is {steps!r}, but must be pairs (frames, labels)") from None
    if len(pairs) != arcs:
        raise error(f"steps has {len(pairs)} pairs, but the scores have {arcs} arcs to a node")
    return flat


def _short_list(name: str, values: Any, most: int, items: str, error: type[Exception]) -> list[Any]:
    """Reads no further than it must, as `values` may be a range or an endless iterator."""
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise error(f"{name} is {values!r}, but must be a sequence of {items}")
    count = len(values) if isinstance(values, Sized) else None
    if count is None or count <= most:
        listed: list[Any] = (
            values.tolist() if hasattr(values, "tolist") else list(islice(values, most + 1))
        )
        if len(listed) <= most:
            return listed
    raise error(f"{name} has {count or 'too many'} entries, but must have from 1 to {most}")
