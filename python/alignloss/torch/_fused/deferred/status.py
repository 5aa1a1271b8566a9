"""What has become of a fused module's calls, and what we say about it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...._warnings import warn_once

NARROW_HEAD = "it has no more classes than inputs, so fusing would gain nothing"
INNER_CHECKPOINT = "a checkpoint around only a part of its call"
NOTHING_CAUGHT = (
    "it has no step that can be fused. A joiner must add its two sides, and then apply an "
    "activation and one linear layer. A CTC head must be a linear layer on a batch of sequences, "
    "with more classes than inputs"
)


@dataclasses.dataclass
class FuseStatus:
    """What has become of a fused module's logits so far.

    Attributes:
        fused: How many losses and alignments were computed without them.
        computed: How many times they were computed after all.
        needed_by: The latest operation that needed them.
    """

    fused: int = 0
    computed: int = 0
    needed_by: str | None = None


STATUSES: weakref.WeakKeyDictionary[torch.nn.Module, FuseStatus] = weakref.WeakKeyDictionary()


class Outcome(NamedTuple):
    owner: str  # The module's class.
    obstacle: str | None  # Why it was not fused and what to do, as a clause. None if it was.
    is_lost: bool  # Whether fusing would have gained something.


class _Latest(threading.local):
    def __init__(self) -> None:
        self.of_head: dict[bool, Outcome] = {}  # A hybrid model runs both kinds before its losses.
        self.calls = 0


_latest = _Latest()


def note_outcome(owner: str, is_head: bool, obstacle: str | None, is_lost: bool = True) -> None:
    _latest.of_head[is_head] = Outcome(owner, obstacle, is_lost and obstacle is not None)


def take_outcome(of_head: bool) -> Outcome | None:
    """Of this thread's latest call of a fused CTC head, or joiner. It is given only once."""
    return _latest.of_head.pop(of_head, None)


def warn_of_need(owner: str, operation: str, subject: str) -> None:
    warn_once(
        f"{owner} {subject}",
        f"{owner} computes all its logits, as {operation} needs them. The results are the same, "
        "but the step takes more time and memory than a fused one.",
        is_lost_gain=True,
    )


def warn_of_idleness(owner: str, reason: str) -> None:
    warn_once(
        f"{owner} idle",
        f"{owner} was given to fuse, but trains unfused, as {reason}.",
        is_lost_gain=True,
    )


@contextlib.contextmanager
def expecting_a_call(module: torch.nn.Module) -> Iterator[None]:
    """Warns if a module in training puts nothing off meanwhile, and never has."""
    before = _latest.calls
    yield
    is_training = module.training and torch.is_grad_enabled()
    if is_training and _latest.calls == before and STATUSES[module] == FuseStatus():
        warn_of_idleness(type(module).__name__, NOTHING_CAUGHT)


class Call:
    """One set of logits that a fused module has put off."""

    def __init__(self, module: torch.nn.Module, is_head: bool) -> None:
        _latest.calls += 1
        self._is_head = is_head
        self.status = STATUSES.setdefault(module, FuseStatus())
        self._owner, self._has_grad_mode = type(module).__name__, torch.is_grad_enabled()
        self._is_trained = self._is_computed = False

    def may_train(self, tensor: torch.Tensor | None) -> bool:
        """A reentrant checkpoint asks for gradients of what it first ran without any."""
        if tensor is None:
            return False
        self._is_trained |= self._has_grad_mode and tensor.requires_grad
        return tensor.requires_grad or not self._has_grad_mode

    def note_fused(self) -> None:
        self.status.fused += 1
        note_outcome(self._owner, self._is_head, None)

    def note_need(self, operation: str) -> None:
        if self._is_computed:
            return
        self._is_computed = True
        self.status.computed += 1
        self.status.needed_by = operation
        note_outcome(
            self._owner, self._is_head, f"{operation} needs its logits. Leave that out of the step"
        )
        if self._is_trained:  # Decoding is expected to read them.
            warn_of_need(self._owner, operation, operation)
