"""The tensor that stands for values which have not been computed, and how operations reach it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...._align import TransducerAlignment
from ..._autograd import internals
from ..._core.arguments import GivenLabels
from ..._core.unevaluated import Unevaluated
from .content import Content, Geometry, Memory, Operand
from .meanings import Hidden, Noise
from .places import Place, dense_strides
from .status import Call

aten = torch.ops.aten
Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)
Meaning = TypeVar("Meaning")

# A rule takes an operation and its arguments, and returns None if it cannot do without values.
_RULES: dict[Any, list[Function]] = {}
_OUT_OF_PLACE: dict[Any, Any] = {}
_NAMES = {"_to_copy": "to", "_local_scalar_dense": "item"}
_NO_MEMORY = (
    "alignloss has put off computing this tensor, so it has no memory for C++ code to read. Call "
    "alignloss.torch.unfuse on the model"
)


def rule(*operations: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for operation in operations:
            _RULES.setdefault(operation, []).append(function)
        return function

    return register


def also_in_place(pairs: dict[Any, Any]) -> None:
    """Lets each operation in place use the rules of the one that it is paired with."""
    _OUT_OF_PLACE.update(pairs)


def are_ordinary(*tensors: Any) -> bool:
    return all(
        type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
        for x in tensors
    )


def _sharing(name: str) -> Function:
    """A method of tensors that hands their memory out, or writes it, with no operation."""

    def method(self: StandIn, *rest: Any, **options: Any) -> Any:
        self.memory.content.expose(name)
        real = self.values_for(name).detach().requires_grad_(self.requires_grad)
        result = getattr(real, name)(*rest, **options)
        return self if result is real else result

    return method


class StandIn(Unevaluated):
    """Has the real tensor's shape, strides, type and device. It stays the same object for good."""

    memory: Memory
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @staticmethod
    def of(memory: Memory, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> StandIn:
        stand_in: StandIn = internals.without_memory(StandIn, *geometry, dtype, device, _NO_MEMORY)
        stand_in.memory = memory
        return stand_in

    @property
    def place(self) -> Place | None:
        layout = self.memory.content.layout
        return layout and layout.place(*Geometry.of(self))

    def view_at(self, geometry: Geometry) -> StandIn:
        """A view is an inference tensor if its base is, whatever the mode."""
        if self.is_inference() == torch.is_inference_mode_enabled():
            return StandIn.of(self.memory, geometry, self.dtype, self.device)
        with torch.inference_mode(self.is_inference()):
            return self.view_at(geometry)

    def values_for(self, needed_by: str) -> Tensor:
        return self.memory.content.evaluate(needed_by).as_strided(*Geometry.of(self))

    def fused_alignment(
        self, labels: GivenLabels, options: dict[str, Any]
    ) -> TransducerAlignment | None:
        from .losses import alignment  # That module is built on this one.

        return alignment(self, labels, options)

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _by_rule(operation, args, kwargs)
        if result is None and operation in _OUT_OF_PLACE:
            result = _in_place(operation, args, kwargs)
        if result is not None:
            return result
        if steps := internals.decomposition(operation):  # Inference mode hands these on whole.
            return steps(*args, **kwargs)
        if operation.is_view or operation is aten._unsafe_view.default:
            result = _view(operation, args, kwargs)
        return _on_values(operation, args, kwargs) if result is None else result

    numpy, data_ptr = _sharing("numpy"), _sharing("data_ptr")
    const_data_ptr, untyped_storage = _sharing("const_data_ptr"), _sharing("untyped_storage")
    __dlpack__, apply_, map_ = _sharing("__dlpack__"), _sharing("apply_"), _sharing("map_")

    def tolist(self) -> Any:
        return self.values_for("tolist").tolist()

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if self.dim() == 0 else object.__format__(self, form)

    def __repr__(self) -> str:  # type: ignore[override]
        shown = repr(self.values_for("repr"))
        if self.grad_fn is not None:
            return f"{shown[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"
        return f"{shown[:-1]}, requires_grad=True)" if self.requires_grad else shown

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf("pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # PyTorch's own refusal.
        return self._as_leaf("deepcopy").__deepcopy__(memo)

    def as_subclass(self, cls: Any) -> Any:
        self.memory.content.expose("as_subclass")
        return aten.alias(self).as_subclass(cls)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.memory = (
            other.memory if isinstance(other, StandIn) else Memory(Content.of_real(other.detach()))
        )

    def _as_leaf(self, needed_by: str) -> Tensor:
        self.memory.content.expose(needed_by)  # `copy.copy` shares the memory.
        leaf = self.values_for(needed_by).detach().requires_grad_(self.requires_grad)
        leaf.grad = self.grad if self.is_leaf else None
        vars(leaf).update({key: x for key, x in vars(self).items() if key not in _OWN_FIELDS})
        return leaf


_OWN_FIELDS = ("memory", "expected_reduction")


def meaning_of(
    tensor: Any, kind: type[Meaning], even_if_stale: bool = False
) -> tuple[Meaning, Place] | None:
    """None unless it is a stand-in for a box of that kind of values."""
    if not isinstance(tensor, StandIn):
        return None
    content = tensor.memory.content
    if not isinstance(content.meaning, kind) or (content.is_stale and not even_if_stale):
        return None
    place = tensor.place
    return place and (content.meaning, place)


def record(
    compute: Callable[..., Tensor],
    operands: Sequence[StandIn],
    meaning: object,
    place: Place | None,
    *,
    like: Tensor,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    call: Call | None = None,
) -> StandIn:
    """A stand-in for `compute` of the operands' values.

    With no `shape` it is laid out as an elementwise result of `like` is. With one it is contiguous,
    or has its dimensions in the order of `strides`.
    """
    if shape is None:
        shape, strides = like.shape, like.stride()
    geometry = Geometry(tuple(shape), dense_strides(shape, strides), 0)
    content = Content(
        compute,
        [Operand(x.memory.content, Geometry.of(x)) for x in operands],
        geometry,
        meaning,
        place and place.laid_out(geometry.strides),
        call or next(filter(None, (x.memory.content.call for x in operands)), None),
    )
    return StandIn.of(Memory(content), geometry, dtype or like.dtype, like.device)


def _by_rule(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for function in _RULES.get(operation, ()):
        if (result := function(operation, *args, **kwargs)) is not None:
            return result
    return None


def _in_place(operation: Any, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """Those who have read the old content keep it, and every view shows the new one."""
    target = args[0]
    if not isinstance(target, StandIn):
        return None
    result = _by_rule(_OUT_OF_PLACE[operation], args, kwargs)
    if result is None:
        return None
    old, new = target.memory.content, result.memory.content
    if old.is_exposed or (old.layout, target.dtype) != (new.layout, result.dtype):
        _on_values(aten.copy_.default, (target, result), {}, _name(operation))
    else:
        target.memory.content = new
    return target


def _view(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, content = args[0], args[0].memory.content if isinstance(args[0], StandIn) else None
    if content is None or any(isinstance(x, Tensor) for x in (*args[1:], *kwargs.values())):
        return None
    if operation is aten.detach.default:  # `Parameter` needs the same type back.
        return base.view_at(Geometry.of(base))
    # A decoder takes many views, and real ones are quicker. `as_subclass` needs a real one.
    is_settled = content.value is not None and not content.has_waiting_readers
    may_train = base.requires_grad or isinstance(content.meaning, (Hidden, Noise))
    if (is_settled and not may_train) or (content.is_exposed and operation is aten.alias.default):
        return None
    tried = aten.view.default if operation is aten._unsafe_view.default else operation
    skeleton = content.skeleton(base.dtype).as_strided(*Geometry.of(base))
    result = tried(skeleton, *args[1:], **kwargs)
    views = [result] if isinstance(result, Tensor) else result
    # `torch.tensor([a, b])` reads a list's single numbers with no operation.
    if any(x.dtype != base.dtype or x.is_neg() or x.numel() == 1 for x in views):
        return None
    views = [base.view_at(Geometry.of(x)) for x in views]
    return views[0] if isinstance(result, Tensor) else views


def _on_values(operation: Any, args: Any, kwargs: dict[str, Any], name: str | None = None) -> Any:
    name = name or _name(operation)
    pairs: list[tuple[StandIn, Tensor]] = []

    def real(stand_in: StandIn) -> Tensor:
        pairs.append((stand_in, stand_in.values_for(name)))
        return pairs[-1][1]

    # Other libraries' operations, such as the collectives, do not all declare what they write.
    is_declared = operation.namespace in ("aten", "alignloss")
    written = (
        internals.written_arguments(operation, args, kwargs) if is_declared else (args, kwargs)
    )
    _replace(written, lambda x: x.memory.content.expose(name))
    result = operation(*_replace(args, real), **_replace(kwargs, real))
    if name.startswith("foreach_"):  # They leave this to their kernels, which saw only the values.
        _replace(written, internals.count_change)

    outputs = result if isinstance(result, (tuple, list)) else (result,)
    shared = [x.untyped_storage() for x in outputs if are_ordinary(x)]
    for stand_in, values in pairs:
        memory = stand_in.memory
        if values.untyped_storage() is not memory.content.evaluate(name).untyped_storage():
            stand_in.memory = Memory(Content.of_real(values))  # As after `set_`.
        if any(values.untyped_storage() is x for x in shared):
            stand_in.memory.content.expose(name)
        if stand_in.memory is not memory or Geometry.of(values) != Geometry.of(stand_in):
            internals.point_at(stand_in, values)
    own = [next((x for x, values in pairs if values is output), output) for output in outputs]
    return type(result)(own) if isinstance(result, (tuple, list)) else own[0]


def _name(operation: Any) -> str:
    name: str = operation.overloadpacket.__name__
    if operation.namespace == "alignloss":
        return f"{name} with these options"
    name = _NAMES.get(name, name.lstrip("_"))
    return f"{name} in the backward pass" if internals.is_in_backward() else name


def _replace(value: Any, change: Callable[[StandIn], Any]) -> Any:
    if isinstance(value, StandIn):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_replace(x, change) for x in value)
    if type(value) is dict:
        return {key: _replace(x, change) for key, x in value.items()}
    return value


@functools.cache
def watch_data_assignments() -> object:
    """`other.data = stand_in` copies a pointer, so the stand-in must have real memory by then."""

    def before(source: Tensor) -> None:
        if isinstance(source, StandIn):
            source.memory.content.expose("data")
            internals.point_at(source, source.values_for("data"))

    return internals.on_data_assignment(before)
