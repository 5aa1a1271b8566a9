from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

CAPACITY_STEP: int
SPAN_BYTES: int

def append(table: Any, logs: _Array, counts: _Array, threads: int) -> None: ...
def score(
    table: Any,
    prefixes: Any,
    candidates: _Array | None,
    scores: _Array,
    weights: _Array,
    spans: _Array,
    threads: int,
) -> None: ...
def advance(
    table: Any,
    prefixes: Any,
    parents: _Array,
    labels: _Array,
    forward: _Array,
    in_label: _Array,
    threads: int,
) -> None: ...
