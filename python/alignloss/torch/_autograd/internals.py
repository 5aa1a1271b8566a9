"""Every name of PyTorch's that is private, or that not all its versions have.

Each is looked up once. One that is missing costs a feature or some speed, and never the import.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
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


# Each says whether something must see every use of a tensor. In doubt, the fast routes stay closed.
OBSERVERS: tuple[Callable[[], Any], ...] = (
    _find("_C._are_functorch_transforms_active", _always),
    _find("_C._len_torch_dispatch_stack", _always),
    _has_dual_level,
)

is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", _find("jit.is_tracing"))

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


# Makes a tensor subclass that has a shape and no memory: `(cls, shape, dtype=, device=)`.
make_wrapper: Callable[..., Any] | None = _find("Tensor._make_wrapper_subclass")
# Around a call that reads a subclass's own shape or graph, and must not reach its overrides.
without_overrides: Callable[[], Any] = _find("_C.DisableTorchFunctionSubclass")


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def remove_hooks(module: torch.nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Handles cannot do it, as a copy of the module has none."""
    tables = [
        x
        for name, x in vars(module).items()
        if name.startswith("_forward_") and isinstance(x, dict)
    ]
    for key in [key for table in tables for key, hook in table.items() if is_ours(hook)]:
        for table in tables:
            table.pop(key, None)


# A decorator, like `torch.compiler.disable`, that imports the compiler only at the first call.
never_compiled: Callable[[Any], Any] = _find("_disable_dynamo", lambda function: function)
# In a backward pass, whether another may follow.
keeps_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", _always)

VIEW_QUERIES = (_find("Tensor._base.__get__"), _find("Tensor._is_view"))
