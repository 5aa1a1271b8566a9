"""Every name of PyTorch's that is private, or that not all its versions have.

Each is looked up once. One that is missing costs a feature or some speed, and never the import.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _always() -> bool:
    return True


def _has_dual_level() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


_is_transformed = _find("_C._are_functorch_transforms_active", _always)
has_dispatch_mode: Callable[[], Any] = _find("_C._len_torch_dispatch_stack", _always)
# Each says whether something must see every use of a tensor. In doubt, the fast routes stay closed.
OBSERVERS: tuple[Callable[[], Any], ...] = (_is_transformed, has_dispatch_mode, _has_dual_level)

is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", _find("jit.is_tracing"))

_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack")


def is_traced() -> bool:
    """By a tracer or a transform. A mode that only watches, such as a FLOP counter, is neither."""
    if is_jit_tracing() or _is_transformed() or _has_dual_level():
        return True
    return bool(has_dispatch_mode()) and (
        _dispatch_modes is None or any(hasattr(x, "_mode_key") for x in _dispatch_modes())
    )


# The current stream of a GPU, without building a `torch.cuda.Stream`.
current_gpu: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)

# Has TorchScript compile calls of a function to calls of an operator.
script_as: Callable[[Callable[..., Any], str], None] = _find(
    "jit._builtins._register_builtin", lambda function, operator: None
)

# Keeps an operator out of the compiler's CUDA graphs.
NOT_IN_CUDA_GRAPHS = [tag for tag in [_find("Tag.cudagraph_unsafe")] if tag is not None]


def quick_apply(
    function: type[torch.autograd.Function], eager_backward: Callable[..., Any]
) -> Callable[..., Any]:
    """`apply` without PyTorch's Python layers round each pass, which a small batch would feel.

    The engine then calls `eager_backward`. Compiled autograd still traces the function's own.
    """
    if node := getattr(function, "_backward_cls", None):
        node.apply = eager_backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def make_nodes_callable(function: type[torch.autograd.Function], call: Callable[..., Any]) -> None:
    """Lets a result's `grad_fn` be called, as those of PyTorch's own operations can be."""
    if node := getattr(function, "_backward_cls", None):
        node.__call__ = lambda ctx, upstream: call(ctx, upstream)


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def tag_compiled_code(tag: str, is_tagged: bool) -> None:
    """Adds `tag` to the keys of the compiler's cache on disk, or takes it out."""
    if (current := _find("compiler.config.cache_key_tag")) is not None:
        torch.compiler.config.cache_key_tag = current.replace(tag, "") + tag * is_tagged


def unknown_size(like: Tensor) -> Any:
    """For a fake tensor whose size only the core knows. It is 0 where sizes cannot be symbols."""
    shapes = getattr(getattr(like, "fake_mode", None), "shape_env", None)
    if shapes is None:
        return 0
    constrain = _find("fx.experimental.symbolic_shapes._constrain_range_for_size")
    if constrain is None or not hasattr(shapes, "create_unbacked_symint"):
        # This breaks the graph, unless the user has allowed such sizes.
        return torch.library.get_ctx().new_dynamic_size()
    size = shapes.create_unbacked_symint()
    constrain(size, min=0)
    return size


@contextlib.contextmanager
def seen_by_outer_jvp() -> Iterator[Callable[[Tensor], Tensor]]:
    """Around a forward-mode rule, which PyTorch hides from an outer `jvp`, so that it would get 0.

    Yields what to apply to each saved tensor.
    """
    depth = _find("_functorch.eager_transforms.JVP_NESTING")
    enable = _find("autograd.forward_ad._set_fwd_grad_enabled")
    if depth is not None and depth < 2:
        yield lambda tensor: tensor
    elif depth is None or enable is None:
        raise NotImplementedError("alignloss has no forward mode on this version of PyTorch")
    else:
        with enable(True):
            yield lambda tensor: forward_ad.unpack_dual(tensor).primal


_make_wrapper = _find("Tensor._make_wrapper_subclass")
_without_dispatch = _find("_C._DisableTorchDispatch")
_refuse_pointers = _find("_C._set_throw_on_mutable_data_ptr")
_below_versions = _find("_C._AutoDispatchBelowADInplaceOrView")
# Only builds with CUDA have these two.
_word_refusal = _find("_C._set_storage_data_ptr_access_error_msg")
_lift_refusal = _find("_C._clear_storage_data_ptr_access_error_msg")
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_KEYS = _find("_C.DispatchKey")
without_function_modes: Callable[[], Any] = _find("_C.DisableTorchFunction")
NO_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl")
CAN_DEFER = None not in (
    *(_make_wrapper, _without_dispatch, _refuse_pointers, _below_versions),
    *(_has_kernel, _KEYS, NO_TORCH_FUNCTION, without_function_modes),
)


def without_memory(
    kind: type,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    refusal: str,
) -> Any:
    """A tensor of a subclass. C++ code that asks for its memory gets an error, and no null."""
    tensor = _make_wrapper(kind, shape, strides, offset, dtype=dtype, device=device)
    _refuse_pointers(tensor)
    if _word_refusal and _lift_refusal:
        _word_refusal(_storage_of(tensor), refusal)
    return tensor


def _storage_of(wrapper: Tensor) -> int:
    with without_function_modes():  # One would call the subclass's own method.
        return int(Tensor.untyped_storage(wrapper)._cdata)


def point_at(wrapper: Tensor, real: Tensor) -> None:
    """Gives such a tensor the memory and the shape of a real one, unseen by autograd."""
    if _lift_refusal:
        _lift_refusal(_storage_of(wrapper))
    with _without_dispatch(), _below_versions():
        wrapper.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())


def count_change(tensor: Tensor) -> None:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def on_data_assignment(action: Callable[[Tensor], None]) -> object:
    """Has `a.data = b` call `action(b)` first if either is a subclass, while the result is kept."""
    library, name = torch.library.Library("aten", "IMPL"), "_has_compatible_shallow_copy_type"
    ask = getattr(torch.ops.aten, name).default

    def kernel(keys: Any, target: Tensor, source: Tensor) -> Any:
        action(source)
        return ask.redispatch(keys.remove(_KEYS.PythonTLSSnapshot), target, source)

    library.impl(name, kernel, "PythonTLSSnapshot", with_keyset=True)
    return library


@functools.cache
def decomposition(operation: Any) -> Callable[..., Any] | None:
    """PyTorch's own code for an operation that is only made of others."""
    name, key = operation.name(), _KEYS.CompositeImplicitAutograd
    is_composite = _has_kernel(name, key) and not _has_kernel(name, _KEYS.CPU)
    return functools.partial(operation._op_dk, key) if is_composite else None


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(operation)]


@functools.cache
def _written(operation: Any) -> list[tuple[int, str]]:
    declared = enumerate(operation._schema.arguments)
    return [(i, x.name) for i, x in declared if x.alias_info and x.alias_info.is_write]


_graph_task = _find("_C._current_graph_task_id", lambda: -1)


def is_in_backward() -> bool:
    return bool(_graph_task() != -1)


def _has_saving_hooks() -> bool | None:
    """Before PyTorch 2.8 they cannot be read, but they cannot be disabled while they are set."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return True


_top_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
# The hooks through which autograd now saves tensors, as under a checkpoint, or None.
saving_hooks: Callable[[], Any] = (
    functools.partial(_top_saving_hooks, False) if _top_saving_hooks else _has_saving_hooks
)


def remove_pre_hooks(module: torch.nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Handles cannot do it, as a copy of the module has none."""
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if is_ours(hook)]:
        del hooks[key]


# A decorator, like `torch.compiler.disable`, that imports the compiler only at the first call.
never_compiled: Callable[[Any], Any] = _find("_disable_dynamo", lambda function: function)
