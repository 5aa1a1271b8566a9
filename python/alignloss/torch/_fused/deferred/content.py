"""The memory behind stand-ins: how to fill it, and who must read it before it changes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._autograd import internals
from .places import Layout
from .status import Call


class Geometry(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        return Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class Operand(NamedTuple):
    content: Content
    geometry: Geometry


class Content:
    """The result of one operation, which is computed when it is first needed.

    Attributes:
        meaning: What the values are, in the terms of meanings.py, with `layout`.
        call: The fused module's call that it comes from, or None if computing it loses nothing.
        is_exposed: Whether its memory may have been written, or may be written unseen.
        is_stale: Whether the values may differ from their meaning, for that reason or a parent's.
    """

    def __init__(
        self,
        compute: Callable[..., Tensor],
        operands: Sequence[Operand],
        geometry: Geometry,
        meaning: object = None,
        layout: Layout | None = None,
        call: Call | None = None,
    ) -> None:
        """`compute` takes the operands' values. Any real tensor that it holds must be a copy."""
        self.value: Tensor | None = None
        self.meaning, self.layout, self.call = meaning, layout, call
        self.is_exposed = False
        self.is_stale: bool = any(x.content.is_stale for x in operands)
        self._pending: tuple[Callable[..., Tensor], Sequence[Operand]] | None = compute, operands
        self._geometry, self._is_inference = geometry, torch.is_inference_mode_enabled()
        self._readers: weakref.WeakSet[Content] = weakref.WeakSet()
        self._lock = threading.Lock()
        for operand in operands:
            operand.content._readers.add(self)
        if any(x.content.is_exposed for x in operands):
            self.evaluate("a change in place")

    @staticmethod
    def of_real(tensor: Tensor) -> Content:
        content = Content(lambda: tensor, (), Geometry.of(tensor))
        content.value, content._pending = tensor, None
        content.expose("")
        return content

    @property
    def has_waiting_readers(self) -> bool:
        return any(x.value is None for x in self._readers)

    def skeleton(self, dtype: torch.dtype) -> Tensor:
        """A tensor with as much memory, or with none, on which to try a view."""
        if self.value is not None:
            return self.value
        return torch.empty(self._geometry.shape, dtype=dtype, device="meta")

    def evaluate(self, needed_by: str) -> Tensor:
        waiting = [self]  # A sum of many gradients is too deep for recursion.
        while self.value is None:
            operands = (waiting[-1]._pending or (None, ()))[1]
            missing = [x.content for x in operands if x.content.value is None]
            del operands  # Each value is freed with its last reader, as in the unfused program.
            if missing:
                waiting.append(missing.pop())
            else:
                waiting.pop()._fill(needed_by)
        return self.value

    def expose(self, needed_by: str) -> None:
        """Before the memory is written, or handed to code that we cannot watch."""
        self.evaluate(needed_by)
        for reader in list(self._readers):
            reader.evaluate(needed_by)
        self._readers.clear()
        self.is_exposed = self.is_stale = True

    def _fill(self, needed_by: str) -> None:
        if self.call:
            self.call.note_need(needed_by)
        with (
            self._lock,
            internals.without_function_modes(),
            torch.inference_mode(self._is_inference),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            if self._pending is None:
                return
            compute, operands = self._pending
            value = compute(*(x.content.evaluate("").as_strided(*x.geometry) for x in operands))
            shape, strides, _ = self._geometry
            pairs = zip(shape, strides, value.stride())
            if value.storage_offset() or any(size > 1 and x != y for size, x, y in pairs):
                value = value.new_empty_strided(shape, strides).copy_(value)
            self.value, self._pending = value, None


class Memory:
    """What a stand-in shares with its views. A recorded change in place gives it a new content."""

    def __init__(self, content: Content) -> None:
        self.content = content
