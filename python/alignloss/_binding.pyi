from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = int | NDArray[Any]
_Integers: TypeAlias = tuple[_Array | list[int], int, bytes]

CTC: int
CTC_UNMERGED: int
RNNT: int
TDT: int
ARCS: int
MONOTONIC: int
CLEAR: int
BLANK_LABELS_AFTER_A_BLANK: int
BLANK_LABELS_LIKE_OTHERS: int
GATHER: int
LATTICE: int
SCATTER: int
BACKENDS: dict[str, int]
DTYPES: dict[str, int]

class Unavailable(RuntimeError): ...

class Problem:
    def __init__(
        self,
        *,
        kind: int,
        dtype: int,
        shape: Sequence[int],
        scores: _Array,
        strides: Sequence[int],
        targets: _Integers,
        input_lengths: _Integers,
        target_lengths: _Integers,
        max_target_length: int,
        flat_target_count: int | None = ...,
        blank: int = ...,
        from_logits: bool = ...,
        zero_infinity: bool = ...,
        row_nodes: _Array | None = ...,
        rows: int = ...,
        chunk_start: int = ...,
        chunk_frames: int = ...,
        threads: int = ...,
        lattice_bytes: int = ...,
        cuda: bool = ...,
        integers_on_device: bool = ...,
        stream: int = ...,
        backend: int | str = ...,
        error: type[Exception] = ...,
        **options: float | Sequence[int] | None,
    ) -> None: ...
    def with_scores(
        self,
        scores: _Array,
        strides: Sequence[int],
        row_nodes: _Array | None = ...,
        rows: int = ...,
    ) -> Problem: ...
    def set_stream(self, stream: int) -> None: ...
    def validate(self) -> None: ...
    def admit_blank_labels(self, warn: Callable[[str], None], rule: int = ...) -> None: ...
    def saved_size(self) -> int: ...
    def workspace_size(self, stages: int = ..., saved: int = ...) -> int: ...
    def choose_backend(self) -> tuple[str, str]: ...
    def compute(
        self,
        stages: int,
        *,
        workspace: _Array | None = ...,
        workspace_bytes: int = ...,
        loss: _Array = ...,
        gradient: _Array = ...,
        gradient_strides: Sequence[int] = ...,
        scale: _Array = ...,
        saved: _Array = ...,
        saved_bytes: int = ...,
        occupancy: _Array = ...,
        label_frames: _Array = ...,
        label_log_probs: _Array = ...,
        score_rows: _Array = ...,
    ) -> None: ...
    def align_workspace_size(self) -> int: ...
    def align(
        self,
        path: _Array,
        frame_log_probs: _Array,
        log_prob: _Array,
        workspace: _Array,
        *,
        workspace_bytes: int,
    ) -> None: ...

def check_sizes(
    shape: tuple[int, ...],
    target_shape: tuple[int, ...],
    cuda: bool = ...,
    error: type[Exception] = ...,
) -> None: ...
def prepare_gpu(stream: int) -> None: ...
def upload_integers(values: int, count: int, destination: int, stream: int) -> None: ...
def set_num_threads(threads: int) -> None: ...
def get_num_threads() -> int: ...
def instruction_set() -> str: ...
def version() -> str: ...
