from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

class CompiledCall:
    score_type: torch.dtype
    score_shape: torch.Size
    def labels(self) -> tuple[Tensor, Any, Any]: ...
    def forward(self, scores: Tensor, for_gradient: bool) -> tuple[Tensor, tuple[Any, ...]]: ...
    def backward(self, upstream: Tensor, saved: Tensor | None, scores: Tensor) -> Tensor: ...

def configure(
    torch_module: Any,
    dtype_codes: dict[Any, int],
    observer_tests: tuple[Callable[[], Any], ...],
    error_type: type[Exception],
    blank_label_warning: Callable[[str], None],
    gpu_module: Any,
) -> None: ...
def are_plain(*values: object) -> bool: ...
def run(record: Callable[..., Any], scores: Tensor, request: tuple[Any, ...]) -> Tensor: ...
def forward(ctx: Any, scores: Tensor, request: tuple[Any, ...]) -> Tensor: ...
def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]: ...
def describe(
    kind: int,
    scores: Tensor,
    labels: tuple[Any, Any, Any],
    reduction: str,
    mean_per_label: bool,
    options: dict[str, Any],
) -> CompiledCall | None: ...
