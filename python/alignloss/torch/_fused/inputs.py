"""A fused loss's inputs are one named tuple, whose fields also give its operators' schema."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

# From the samples' weights to the gradients of the differentiable inputs, which are new tensors
# each time.
Backward = Callable[[Tensor], Sequence[Tensor | None]]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    int | None: "int?",
    list[bool]: "bool[]",
    list[int] | None: "int[]?",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}


def declarations(inputs: Any, with_defaults: bool = True) -> list[str]:
    """Stored graphs name the operators, so a new field goes last, and has a default."""
    defaults = inputs._field_defaults if with_defaults else {}
    return [
        f"{_SCHEMA_TYPES[kind]} {name}" + (f"={defaults[name]!r}" if name in defaults else "")
        for name, kind in get_type_hints(inputs).items()
    ]
