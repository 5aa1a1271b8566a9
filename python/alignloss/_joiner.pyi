from collections.abc import Sequence

ACTIVATIONS: dict[str, int]
WIDTH_STEP: int
MOST_BOUNDED_DURATIONS: int

class Kernels:
    def __init__(
        self,
        *,
        dtype: int,
        sizes: tuple[int, ...],
        sides: tuple[int, ...],
        rounds_sums: bool,
        activation: str,
        negative_slope: float,
        keys: tuple[int, ...],
        least_kept: int,
        threads: int,
        stream: int | None,
    ) -> None: ...
    def rows(self, nodes: int, count: int, values: int) -> None: ...
    def backward(
        self, nodes: int, count: int, gradient: int, encoded: int, predicted: int
    ) -> None: ...
    def bound(
        self,
        shared: Sequence[int],
        own: Sequence[int],
        durations: int,
        relative_error: float,
        longest_hidden: int,
        is_wanted: int,
        arcs: int,
    ) -> None: ...
    def choose(
        self,
        occupancy: int,
        loss: int,
        margin_bits: int,
        is_unknown: int,
        is_chosen: int,
        is_used: int,
    ) -> None: ...
