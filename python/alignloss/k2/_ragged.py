"""k2's ragged tensors with two axes, which is how a recipe holds its targets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..torch._core.errors import ArgumentError
from ._missing import refuse


class RaggedShape:
    """The rows' lengths. They stay on the host, so that nothing waits for a GPU to learn a size."""

    num_axes = 2
    _lengths: Tensor
    device: torch.device

    def __init__(self, *arguments: Any) -> None:
        refuse("k2.RaggedShape(...)")

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"k2.RaggedShape.{name}")

    @classmethod
    def _of(cls, lengths: Tensor, device: torch.device) -> RaggedShape:
        shape = cls.__new__(cls)
        shape._lengths, shape.device = lengths, device
        return shape

    @property
    def dim0(self) -> int:
        return len(self._lengths)

    def tot_size(self, axis: int) -> int:
        _check_axis(axis, (0, 1))
        return int(self._lengths.sum()) if axis else self.dim0

    def row_splits(self, axis: int) -> Tensor:
        """Where each row starts among the values, and where the last ends."""
        _check_axis(axis, (1,))
        ends = self._lengths.cumsum(0)
        return torch.nn.functional.pad(ends, (1, 0)).to(self.device, torch.int32)


class RaggedTensor:
    """Rows of different lengths, from lists, from a matrix, or from a shape and its values."""

    num_axes = 2

    def __init__(self, data: Any, dtype: Any = None, device: Any = None) -> None:
        if isinstance(data, RaggedShape):
            lengths, values, dtype = data._lengths, dtype, None
            if values.shape != (data.tot_size(1),):
                raise ArgumentError(
                    f"the values have shape {tuple(values.shape)}, but the rows hold "
                    f"{data.tot_size(1)}"
                )
        elif isinstance(data, Tensor) and data.dim() == 2:
            lengths, values = torch.full((len(data),), data.shape[1], device="cpu"), data.flatten()
        elif isinstance(data, (list, tuple)) and all(isinstance(x, (list, tuple)) for x in data):
            lengths = torch.tensor([len(row) for row in data], dtype=torch.int64, device="cpu")
            values = _values_of(list(itertools.chain.from_iterable(data)), dtype)
        else:
            refuse("k2.RaggedTensor of anything but a matrix or a list of lists")
        self.values: Tensor = values.to(device, dtype)
        self.shape = RaggedShape._of(lengths, self.values.device)

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"k2.RaggedTensor.{name}")

    def __getitem__(self, index: Any) -> NoReturn:
        refuse("Indexing a k2.RaggedTensor")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RaggedTensor) and self.tolist() == other.tolist()

    def __repr__(self) -> str:
        return f"RaggedTensor({self.tolist()}, dtype={self.dtype})"

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dim0(self) -> int:
        return self.shape.dim0

    def tot_size(self, axis: int) -> int:
        return self.shape.tot_size(axis)

    def to(self, *arguments: Any, **keywords: Any) -> RaggedTensor:
        return RaggedTensor(self.shape, self.values.to(*arguments, **keywords))

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self.values.cpu().split(self.shape._lengths.tolist())]

    def pad(self, mode: str, padding_value: float) -> Tensor:
        """The rows as a matrix that is as wide as the longest."""
        if mode != "constant":
            refuse(f"k2.RaggedTensor.pad(mode={mode!r})")
        lengths = self.shape._lengths
        is_used = torch.arange(max(lengths.tolist(), default=0), device="cpu") < lengths[:, None]
        padding = self.values.new_full(is_used.shape, padding_value)
        return padding.masked_scatter(is_used.to(self.device), self.values)


def cat(srcs: Sequence[RaggedTensor], axis: int) -> RaggedTensor:
    """On axis 0 the rows follow each other. On axis 1 each row is joined with its fellows."""
    _check_axis(axis, (0, 1))
    values, lengths = torch.cat([x.values for x in srcs]), [x.shape._lengths for x in srcs]
    if axis == 0:
        return RaggedTensor(RaggedShape._of(torch.cat(lengths), values.device), values)
    if len({x.dim0 for x in srcs}) > 1:
        raise ArgumentError(f"the tensors have {[x.dim0 for x in srcs]} rows, which must be equal")
    order = torch.cat([torch.repeat_interleave(x) for x in lengths]).argsort(stable=True)
    shape = RaggedShape._of(torch.stack(lengths).sum(0), values.device)
    return RaggedTensor(shape, values[order.to(values.device)])


def _values_of(numbers: list[Any], dtype: torch.dtype | None) -> Tensor:
    if any(isinstance(x, (list, tuple)) for x in numbers):
        refuse("k2.RaggedTensor with more than two axes")
    has_fractions = any(isinstance(x, float) for x in numbers)
    dtype = dtype or (torch.float32 if has_fractions else torch.int32)
    return torch.tensor(numbers, dtype=dtype, device="cpu")


def _check_axis(axis: int, allowed: tuple[int, ...]) -> None:
    if axis not in allowed:
        raise ArgumentError(f"axis is {axis}, but must be one of {allowed}")
