"""What became of a thread's latest call of a fused module, for `alignloss run` to say."""

from __future__ import annotations

import threading
from typing import NamedTuple

NARROW_HEAD = "it has no more classes than inputs, so fusing would gain nothing"
NOTHING_CAUGHT = (
    "it has no step that can be fused. A joiner must add its two sides, and then apply an "
    "activation and one linear layer"
)


class Outcome(NamedTuple):
    owner: str  # The module's class.
    obstacle: str | None  # Why it was not fused and what to do, as a clause. None if it was.
    is_lost: bool  # Whether fusing would have gained something.


_latest = threading.local()


def note_outcome(owner: str, obstacle: str | None, is_lost: bool = True) -> None:
    _latest.outcome = Outcome(owner, obstacle, is_lost and obstacle is not None)


def take_outcome() -> Outcome | None:
    """Ask right after a loss. None if no fused module has run since the last time."""
    outcome: Outcome | None = vars(_latest).pop("outcome", None)
    return outcome
