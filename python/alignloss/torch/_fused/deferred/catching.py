"""Makes the first stand-in, from the calls that a fused module makes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._autograd import internals
from ..._core.devices import is_served
from ..._core.problem import DTYPES
from .meanings import Hidden
from .places import Place
from .status import INNER_CHECKPOINT, Call
from .tensor import Function, StandIn, are_ordinary, record

_SUMS = (Tensor.add, Tensor.__add__, torch.add)
# Every kind of checkpoint runs its function from one of these, both times.
_REPLAYERS = (torch.autograd.function.__file__, torch.utils.checkpoint.__file__)


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.catchers: list[Catcher] = []


_under_way = _UnderWay()


class Catcher(TorchFunctionMode):
    """Catches a joiner's sum, and the product of a CTC `head` if one is given."""

    def __init__(
        self, module: torch.nn.Module, head: torch.nn.Module | None, *, sums: bool, always: bool
    ) -> None:
        """With `always`, a loss is known to follow, so the head's size does not matter."""
        super().__init__()
        self._module, self._head, self._sums, self.always = module, head, sums, always
        self.calls: list[Call] = []
        self.frame: FrameType | None = None
        self.saving_hooks = internals.saving_hooks()

    def run(self, method: Function, /, *arguments: Any, **keywords: Any) -> Any:
        catchers, depth = _under_way.catchers, len(_under_way.catchers)
        try:
            self.frame = sys._getframe()
            catchers.append(self)
            with self:
                return method(*arguments, **keywords)
        finally:
            self.frame = None
            del catchers[depth:]

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (kwargs or torch.compiler.is_compiling()):
            if self._sums and function in _SUMS and len(args) == 2:
                if (total := self._sum(*args)) is not None:
                    return total
            elif (function is F.linear or function is F.conv1d) and self._is_of_head(args[1]):
                args = (head_input(self._module, args[0], self._head, self), *args[1:])
        return function(*args, **kwargs or {})

    def _sum(self, first: Any, second: Any) -> Tensor | None:
        if not (_can_start(first, 4) and _can_start(second, 4) and first.device == second.device):
            return None
        given = [_without_repeats(x) for x in (first, second)]
        operands = [first, second] if given[0].shape[2] == 1 else [second, first]
        encoded, predicted = given if given[0].shape[2] == 1 else given[::-1]
        (samples, frames, _, units), positions = encoded.shape, predicted.shape[2]
        shape = (samples, frames, positions, units)
        # A decoder's step has one frame or one position, and its logits are always read. Those of a
        # few nodes take less memory than the weight's copy.
        if (
            encoded.shape[2] != 1
            or min(frames, positions) == 1
            or (samples * frames * positions <= units and not self._module.training)
            or predicted.shape != (samples, 1, positions, units)
            or any(size not in (1, x) for y in operands for size, x in zip(y.shape, shape))
        ):
            return None
        self.calls.append(call := Call(self._module, is_head=False))
        place = Place.whole(shape, range(4))
        if may_be_replayed_without(self):
            _give_up(call, first, second)
            return None
        if internals.has_dispatch_mode():
            # The mode must see every operation. But it may see only one of a checkpoint's two runs,
            # which must draw the same dropout mask, so the real sum still becomes a stand-in.
            hidden = Hidden(call, (encoded[:, :, 0], predicted[:, 0]), (False, False))
            total = first + second
            return _start(lambda: _standing_for(total.detach(), hidden, place), total)

        def make() -> StandIn:
            # Copies, as the caller may change its own in place before the logits are needed.
            sides = (encoded.clone(), predicted.clone())
            wanted = tuple(map(call.may_train, operands))
            hidden = Hidden(call, (sides[0][:, :, 0], sides[1][:, 0]), wanted)
            corner = first[:2, :2, :2, :2] + second[:2, :2, :2, :2]  # It has the sum's order.
            order = corner.stride()
            compute = lambda: sides[0] + sides[1]  # noqa: E731
            return record(
                compute, [], hidden, place, like=corner, shape=shape, strides=order, call=call
            )

        return _start(make, first, second)

    def _is_of_head(self, weight: Tensor) -> bool:
        head: Any = self._head
        if head is None:
            return False
        own = dict(head.named_parameters(recurse=False)).get("weight")
        # Reading a parametrised weight again would compute it again, so its size must tell.
        return weight is own if own is not None else weight.shape[:2] == head_size(head)


def head_size(head: Any) -> tuple[int, int]:
    """Its classes and its inputs."""
    if isinstance(head, torch.nn.Conv1d):
        return head.out_channels, head.in_channels
    return getattr(head, "out_features", 0), getattr(head, "in_features", 0)


def head_input(module: torch.nn.Module, hidden: Any, head: Any, catcher: Catcher | None) -> Any:
    """A copy of a CTC head's input as a stand-in, so that the product with it is recorded."""
    if not _can_start(hidden, 3):
        return hidden
    is_convolution, (classes, units) = isinstance(head, torch.nn.Conv1d), head_size(head)
    rows = hidden.numel() // max(units, 1)
    is_trained = (catcher and catcher.always) or (module.training and torch.is_grad_enabled())
    # A decoder's few rows of logits take less memory than the copies that would stand for them.
    if not (is_trained or rows * classes > (rows + classes) * units):
        return hidden
    if not are_ordinary(*head.parameters(recurse=False)):
        return hidden
    call = Call(module, is_head=True)
    if catcher and may_be_replayed_without(catcher):
        _give_up(call, hidden, *head.parameters())
        return hidden
    if internals.has_dispatch_mode():  # A checkpoint's other run must save the same tensors.
        return hidden.contiguous()

    def make() -> StandIn:
        own = hidden.clone(memory_format=torch.contiguous_format)
        meaning = Hidden(call, (own.mT if is_convolution else own,), (call.may_train(hidden),))
        place = Place.whole(own.shape, (0, 2, 1) if is_convolution else (0, 1, 2))
        return record(own.clone, [], meaning, place, like=own)

    return _start(make, hidden)


def _give_up(call: Call, *inputs: Tensor) -> None:
    for tensor in inputs:
        call.may_train(tensor)
    call.note_need(INNER_CHECKPOINT)


def _standing_for(values: Tensor, hidden: Hidden, place: Place) -> StandIn:
    stand_in = record(lambda: values, [], hidden, place, like=values)
    stand_in.memory.content.expose("")
    return stand_in


def catcher_of(call: Call) -> Catcher | None:
    """None once its module has returned."""
    return next((x for x in _under_way.catchers if call in x.calls), None)


def may_be_replayed_without(catcher: Catcher | None) -> bool:
    """Whether a checkpoint may run the caller again, without this call of a fused module."""
    frame: FrameType | None = sys._getframe()
    while frame is not (catcher and catcher.frame) and frame:
        if frame.f_code.co_filename in _REPLAYERS:
            return True
        frame = frame.f_back
    return bool(internals.saving_hooks() != (catcher and catcher.saving_hooks))


class _Start(torch.autograd.Function):
    """A sum of its inputs, or a copy of one. The engine sums the gradient to each one's shape."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], StandIn], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(upstream if is_wanted else None for is_wanted in ctx.needs_input_grad[1:])


def _start(make: Callable[[], StandIn], *inputs: Tensor) -> Tensor:
    stand_in: Tensor = _Start.apply(make, *inputs)
    return stand_in


def _without_repeats(side: Tensor) -> Tensor:
    """As it was before `expand`."""
    frames, positions = (slice(None if side.stride(dim) else 1) for dim in (1, 2))
    return side.detach()[:, frames, positions]


def _can_start(tensor: Any, dimensions: int) -> bool:
    return (
        are_ordinary(tensor)
        and tensor.dim() == dimensions
        and tensor.dtype in DTYPES
        and tensor.numel() > 0
        and is_served(tensor)
        and internals.CAN_DEFER
        and not internals.is_traced()
    )
