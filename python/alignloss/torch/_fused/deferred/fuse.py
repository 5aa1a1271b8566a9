"""`fuse`, which lets a model that is written the usual way reach the `linear_` losses."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._autograd import internals
from ..._core.errors import ArgumentError
from . import status
from .catching import Catcher, head_input, head_size
from .status import STATUSES, FuseStatus
from .tensor import watch_data_assignments

Module = TypeVar("Module", bound=torch.nn.Module)
Method = Callable[..., Any]

# The one switch: an attribute that `fuse` makes True and `unfuse` False. Without it, a module is
# fused only by a toolkit's `install`. As a bool, it needs nothing of ours in a copy or a pickle.
_SWITCH = "_is_fused_by_alignloss"
_EVENT = "alignloss.fuse"
_LAYERS = (torch.nn.Linear, torch.nn.Conv1d)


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
    for part in module.modules():
        if vars(part).get(_SWITCH) is False:
            del vars(part)[_SWITCH]
    # PyTorch's own classes are not ours to change. A container passes the call on to its last part.
    target: Any = module
    while _is_pytorchs(owner := _owner_of_forward(target)) and not isinstance(target, _LAYERS):
        if not (parts := [x for x in target.children() if _layers(x) or not _is_pytorchs(type(x))]):
            raise ArgumentError(
                f"fuse takes a joiner or an output layer, but this {type(module).__name__} has "
                "neither a forward method of its own, nor a Linear or Conv1d layer"
            )
        target = next(filter(_layers, reversed(parts)), parts[-1])
    if not _is_pytorchs(owner):
        if not getattr(owner.forward, "obeys_fuse", False):
            owner.forward = _switchable(owner.forward, _run_as_asked)
    else:
        watch_data_assignments()
        internals.remove_pre_hooks(target, _is_our_hook)
        target.register_forward_pre_hook(_Hook())
    vars(target)[_SWITCH] = True
    _warn_if_bypassed(target)
    return module


def unfuse(module: Module) -> Module:
    """Undoes `fuse`, or a toolkit's fusing, for a module and all its parts. Returns the module.

    Examples:
        >>> import torch, alignloss.torch
        >>> layer = alignloss.torch.fuse(torch.nn.Linear(8, 100))
        >>> type(alignloss.torch.unfuse(layer)(torch.randn(30, 1, 8)))
        <class 'torch.Tensor'>
    """
    for part in module.modules():
        vars(part)[_SWITCH] = False
        internals.remove_pre_hooks(part, _is_our_hook)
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


def fused_method(method: Method) -> Method:
    """A joiner's method as it is after `fuse`, for a toolkit's `install` to put in its class."""

    def run(method: Method, module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if getattr(module, _SWITCH, None) is False or not _begin(module, is_head=False):
            return method(module, *arguments, **keywords)
        catcher = Catcher(module, None, sums=True, always=True)
        return catcher.run(method, module, *arguments, **keywords)

    return _switchable(method, run)


def fused_head(method: Method, head_of: Callable[..., torch.nn.Module | None]) -> Method:
    """The same for a method that runs a CTC head. `head_of` takes its arguments, and names that."""

    def run(method: Method, module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        head = head_of(module, *arguments, **keywords)
        if head is None or getattr(module, _SWITCH, None) is False:
            return method(module, *arguments, **keywords)
        classes, units = head_size(head)
        if classes <= units and not getattr(module, _SWITCH, None):
            if not torch.compiler.is_compiling():
                status.note_outcome(type(module).__name__, True, status.NARROW_HEAD, is_lost=False)
        elif _begin(module, is_head=True):
            catcher = Catcher(module, head, sums=False, always=True)
            return catcher.run(method, module, *arguments, **keywords)
        return method(module, *arguments, **keywords)

    return _switchable(method, run)


def _run_as_asked(
    method: Method, module: torch.nn.Module, /, *arguments: Any, **keywords: Any
) -> Any:
    """The `forward` of a class that `fuse` has met. Its other instances are left alone."""
    if not getattr(module, _SWITCH, None):
        return method(module, *arguments, **keywords)
    inputs = (*arguments, *keywords.values())
    sides = sum(torch.is_tensor(x) and x.is_floating_point() and x.dim() > 2 for x in inputs)
    if not _begin(module, is_head=sides < 2):
        return method(module, *arguments, **keywords)
    catcher = Catcher(module, None if sides > 1 else _head(module), sums=True, always=False)
    with status.expecting_a_call(module):
        return catcher.run(method, module, *arguments, **keywords)


class _Hook:
    """Fuses one of PyTorch's own layers. In a pickle it becomes a callable that does nothing."""

    @property
    def __name__(self) -> str:
        """Of PyTorch's code, only TorchScript insists on it."""
        raise AttributeError("call alignloss.torch.unfuse on this model before you script it")

    def __call__(self, layer: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not _begin(layer, is_head=True):
            return None
        with status.expecting_a_call(layer):
            return tuple(head_input(layer, x, layer, None) for x in inputs)

    def __deepcopy__(self, memo: Any) -> _Hook:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (sys.audit, _EVENT)


def _is_our_hook(hook: Any) -> bool:
    is_unpickled = isinstance(hook, functools.partial) and hook.args == (_EVENT,)
    return is_unpickled or isinstance(hook, _Hook)


def _switchable(method: Method, run: Method) -> Method:
    """`method`, called through `run`.

    TorchScript finds the source through `wraps`, but looks its names up in the wrapper's globals.
    So the wrapper gets the method's, and a scripted module is simply unfused.
    """

    def call(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        return run(method, module, *arguments, **keywords)

    watch_data_assignments()
    source = inspect.unwrap(method)
    names = getattr(source, "__globals__", {})
    if "<locals>" in getattr(source, "__qualname__", ""):  # Else a copy would only pin them.
        names = dict(names)
        for name, cell in zip(source.__code__.co_freevars, source.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                names[name] = cell.cell_contents
    # The compiler limits how often it compiles one code object, so each wrapper has its own.
    code = call.__code__.replace(co_name=getattr(source, "__name__", "call"))
    wrapper = types.FunctionType(code, names, closure=call.__closure__)
    functools.update_wrapper(wrapper, method)
    vars(wrapper).update(obeys_fuse=True, __signature__=inspect.signature(method))
    return wrapper


def _begin(module: torch.nn.Module, is_head: bool) -> bool:
    """Whether this call of the module can put its logits off."""
    owner = type(module).__name__
    if torch.compiler.is_compiling():
        return _refuse_while_compiling(owner, is_head, module.training)
    STATUSES.setdefault(module, FuseStatus())
    if internals.is_traced():
        status.note_outcome(owner, is_head, "a tracer or a transform runs it")
        return False
    is_watched = internals.has_dispatch_mode()
    status.note_outcome(
        owner, is_head, "a dispatch mode runs it" if is_watched else status.NOTHING_CAUGHT
    )
    return True


@internals.constant_while_compiling
def _refuse_while_compiling(owner: str, is_head: bool, is_training: bool) -> bool:
    operation = "a compiled or exported graph"
    status.note_outcome(owner, is_head, f"{operation} needs its logits. Compile the encoder alone")
    if is_training:
        status.warn_of_need(owner, operation, "idle")
    return False


def _warn_if_bypassed(module: torch.nn.Module) -> None:
    """A gradient for a module that has never been called shows that it is run another way."""
    trained = [
        x
        for x in module.parameters()
        if x.requires_grad and x.is_leaf and type(x) is torch.nn.Parameter
    ]
    if not trained:
        return
    reference = weakref.ref(module)

    def check(_: Tensor) -> None:
        handle.remove()
        if (alive := reference()) is not None and vars(alive)[_SWITCH] and alive not in STATUSES:
            status.warn_of_idleness(
                type(alive).__name__,
                "its weights are used without a call of the module. Call it as module(...), or "
                "give fuse the module that calls it",
            )

    handle = trained[-1].register_post_accumulate_grad_hook(check)


def _layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [x for x in module.modules() if isinstance(x, _LAYERS)]


def _head(module: torch.nn.Module) -> torch.nn.Module | None:
    """Its last layer. Among several, a narrow one may be a projection, and would gain nothing."""
    layers = _layers(module)
    is_head = len(layers) == 1 or (layers and operator.gt(*head_size(layers[-1])))
    return layers[-1] if is_head else None


def _owner_of_forward(module: torch.nn.Module) -> Any:
    return next(x for x in type(module).__mro__ if "forward" in vars(x))


def _is_pytorchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")
