"""The operations that were put off, and their replay."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._warnings import warn_once
from ..._autograd.internals import version_of
from .outcome import note_outcome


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

    def note_need(self, owner: str, operation: str, is_training: bool) -> None:
        self.computed += 1
        self.needed_by = operation
        note_outcome(owner, f"{operation} needs its logits. Leave that out of the training step")
        if is_training:  # Decoding is expected to read them.
            warn_once(
                f"{owner} {operation}",
                f"{owner} computes all its logits, as {operation} needs them. The results are "
                "the same, but the step takes more time and memory than a fused one.",
            )


class Family:
    """All the steps that follow from one caught call.

    They are computed together or not at all. After that, views and changes in place are PyTorch's
    own, and so mean what they would have meant.
    """

    def __init__(self, owner: str, status: FuseStatus) -> None:
        self.status = status
        self.is_computed = self.has_fused = self.is_gradient_wanted = False
        self.is_in_module = True
        self.idle_hooks: list[Callable[..., Any]] = []  # They must run, but read no gradient.
        self.steps: list[weakref.ref[Step]] = []
        self.owner = owner

    def note_need(self, operation: str, is_training: bool = True) -> None:
        if not self.is_computed:
            self.status.note_need(self.owner, operation, is_training)

    def compute(self, needed_by: str) -> None:
        if self.is_computed:
            return
        steps = [step for reference in self.steps if (step := reference())]
        self.note_need(needed_by, any(x.wants_gradient for x in steps))
        # A checkpoint that began after the module returned would not see these tensors again.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with contextlib.nullcontext() if self.is_in_module else own_hooks:
            while steps:  # Each is dropped once nothing needs it, as in the module itself.
                steps.pop(0).compute()
        self.is_computed = True


class Step:
    """One operation, with the modes that it was called in."""

    def __init__(
        self,
        family: Family,
        function: Callable[..., Tensor],
        parents: tuple[Step, ...],
        leaves: tuple[Tensor, ...],
        device: str,
    ) -> None:
        """`function` takes the parents' values, and closes over the real tensors in `leaves`."""
        self.family = family
        self.value: Tensor | None = None
        self.version = 0
        inherited = (x for parent in parents for x in parent.leaves)
        self.leaves: list[Tensor] = [
            *{id(x): x for x in (*inherited, *leaves) if x.requires_grad}.values()
        ]
        if not torch.is_grad_enabled():
            self.leaves = []
        self.idle_hooks: list[Callable[..., Any]] = []
        self._function, self.parents = function, parents
        self._modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        self._autocast = (
            device,
            torch.get_autocast_dtype(device),
            torch.is_autocast_enabled(device),
        )
        family.steps.append(weakref.ref(self))

    @property
    def wants_gradient(self) -> bool:
        return bool(self.leaves)

    def compute(self) -> None:
        if self.value is None:
            self.value = self.peek()
            self.version = version_of(self.value)
            if not self.family.has_fused:  # Otherwise its backward pass may want a replay.
                self.parents = ()
            for hook in self.idle_hooks:
                self.value.register_hook(hook)

    def peek(self) -> Tensor:
        """The value, without keeping it."""
        if self.value is not None:
            return self.value
        return self._apply([parent.peek() for parent in self.parents])

    def replay(self, done: dict[Step, Tensor]) -> Tensor:
        """The value with a graph of its own, whose gradients also meet the kept values' hooks."""
        if self not in done:
            done[self] = self._apply([parent.replay(done) for parent in self.parents])
            if (
                (kept := self.value) is not None
                and kept.requires_grad
                and all(kept is not x.value for x in self.parents)
            ):
                done[self].register_hook(lambda gradient: _through_hooks(kept, gradient))
        return done[self]

    def _apply(self, inputs: list[Tensor]) -> Tensor:
        with (
            torch.inference_mode(self._modes[0]),
            torch.set_grad_enabled(self._modes[1]),
            torch.autocast(*self._autocast, cache_enabled=False),
        ):
            return self._function(*inputs)


def _through_hooks(tensor: Tensor, gradient: Tensor) -> Tensor:
    return torch.autograd.grad(tensor, tensor, gradient, True, torch.is_grad_enabled())[0]
