"""`fuse`, which lets a model that is written the usual way reach the `linear_` losses."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..._autograd import internals
from ..._core.errors import ArgumentError
from .catching import STATUSES, catching, is_worth_fusing, last_layer
from .outcome import NARROW_HEAD, note_outcome
from .record import FuseStatus

Module = TypeVar("Module", bound=torch.nn.Module)


def fuse(module: Module) -> Module:
    """Puts off a module's logits, so that they are never computed if only our losses read them.

    It changes no result, beyond rounding and which dropout mask is drawn. Any other use of the
    logits computes them, and in training one warning then names that use.

    Args:
        module: A transducer's joiner, which adds (N, T, 1, H) to (N, 1, U + 1, H) and applies an
            activation, perhaps dropout, and a linear layer. Or a CTC model's output layer.

    Returns:
        The same module. Its parameters and its `state_dict` are unchanged.

    Examples:
        >>> import torch, alignloss.torch
        >>> layer = alignloss.torch.fuse(torch.nn.Linear(8, 100))
        >>> log_probs = layer(torch.randn(30, 1, 8)).log_softmax(-1)  # It takes no memory.
        >>> alignloss.torch.ctc_loss(log_probs, torch.tensor([[7, 2]]), [30], [2]).backward()
        >>> alignloss.torch.fuse_status(layer)
        FuseStatus(fused=1, computed=0, needed_by=None)
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"fuse takes a torch.nn.Module, not a {type(module).__name__}")
    unfuse(module)
    module.register_forward_pre_hook(_Hook(_enter), with_kwargs=True)
    module.register_forward_hook(_Hook(_leave), prepend=True, always_call=True)
    return module


def unfuse(module: Module) -> Module:
    """Undoes `fuse`, and returns the same module.

    Examples:
        >>> import torch, alignloss.torch
        >>> layer = alignloss.torch.fuse(torch.nn.Linear(8, 100))
        >>> type(alignloss.torch.unfuse(layer)(torch.randn(30, 1, 8)))
        <class 'torch.Tensor'>
    """
    internals.remove_hooks(module, lambda hook: isinstance(hook, _Hook))
    return module


def fuse_status(model: torch.nn.Module) -> FuseStatus:
    """How often the fused modules in `model` have gone without their logits, and how often not.

    The result's `fused` counts the losses and alignments that ran without logits, `computed` the
    times that logits were computed after all, and `needed_by` names the latest such use.

    Examples:
        >>> import torch, alignloss.torch
        >>> layer = alignloss.torch.fuse(torch.nn.Linear(8, 100))
        >>> with torch.no_grad():
        ...     best = layer(torch.randn(30, 1, 8)).argmax(-1)
        >>> alignloss.torch.fuse_status(layer)
        FuseStatus(fused=0, computed=1, needed_by='argmax')
    """
    found = [STATUSES[x] for x in model.modules() if x in STATUSES]
    needed_by = next((x.needed_by for x in found if x.needed_by), None)
    return FuseStatus(sum(x.fused for x in found), sum(x.computed for x in found), needed_by)


def fused_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """A joiner's method as it is after `fuse`, for a toolkit's `install` to put in its class."""

    @functools.wraps(method)
    def call(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with catching(module):
            return method(module, *arguments, **keywords)

    return call


def fused_head(
    method: Callable[..., Any], head_of: Callable[..., torch.nn.Module | None]
) -> Callable[..., Any]:
    """The same for a method that runs a CTC head. `head_of` takes its arguments, and names that."""

    @functools.wraps(method)
    def call(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        head = head_of(module, *arguments, **keywords)
        if not is_worth_fusing(head):
            if head is not None and not torch.compiler.is_compiling():
                note_outcome(type(module).__name__, NARROW_HEAD, is_lost=False)
            return method(module, *arguments, **keywords)
        with catching(module, head):
            return method(module, *arguments, **keywords)

    return call


class _Hook:
    """A copy of the module keeps it. A pickle gets a callable that does nothing and is not ours."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        self._function(*arguments)

    def __deepcopy__(self, memo: Any) -> _Hook:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (sys.audit, "alignloss.fuse")


class _Calls(threading.local):
    def __init__(self) -> None:
        self.under_way: list[tuple[torch.nn.Module, Any]] = []


_calls = _Calls()


def _enter(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        catching(module)
        return
    while _calls.under_way and _calls.under_way[-1][0] is module:  # Ctrl-C runs no hook.
        _leave(module)
    inputs = (*arguments, *keywords.values())
    is_joiner = (
        sum(torch.is_tensor(x) and x.is_floating_point() and x.dim() > 2 for x in inputs) > 1
    )
    context = catching(module, None if is_joiner else last_layer(module))
    context.__enter__()
    _calls.under_way.append((module, context))


def _leave(module: torch.nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _calls.under_way and _calls.under_way[-1][0] is module:
        _calls.under_way.pop()[1].__exit__(None, None, None)
