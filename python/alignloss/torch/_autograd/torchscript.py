"""TorchScript and `torch.fx`, which record a whole call to a public function as one node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.arguments import as_lengths
from .internals import is_jit_tracing, script_as

Function = TypeVar("Function", bound=Callable[..., Any])

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    int: "int",
    int | None: "int?",
    Sequence[int]: "int[]",
    float: "float",
    bool: "bool",
    str: "str",
}


def traceable(function: Function) -> Function:
    """Defines `torch.ops.alignloss.<name>_call`, which has the function's signature and runs it.

    Stored TorchScript names that operator, so arguments may only be added at the end. The
    function's module must not postpone its annotations, which `torch.fx` could not pickle.
    """
    name, signature = f"{function.__name__}_call", inspect.signature(function)
    torch.library.define(f"alignloss::{name}", _schema(signature))
    torch.library.impl(f"alignloss::{name}", "CompositeImplicitAutograd", function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_dynamo_compiling():
            if is_jit_tracing():
                return _record(name, signature.bind(*arguments, **keywords))
            scores = arguments[0] if arguments else next(iter(keywords.values()), None)
            if type(scores) is not Tensor and isinstance(scores, torch.fx.Proxy):
                return scores.tracer.create_proxy("call_function", call, arguments, keywords)
        return function(*arguments, **keywords)

    script_as(call, f"alignloss::{name}")
    return cast(Function, call)


def _schema(signature: inspect.Signature) -> str:
    parts: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        parts.append(f"{_SCHEMA_TYPES[parameter.annotation]} {parameter.name}{default}")
    return f"({', '.join(parts)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def _record(name: str, bound: inspect.BoundArguments) -> Any:
    for key, value in bound.arguments.items():
        if key.endswith(("_lengths", "_indices")) and value is not None:
            is_traced = isinstance(value, (list, tuple)) and any(map(torch.is_tensor, value))
            # While tracing, a size is a tensor, and must stay one to follow the input's shape.
            bound.arguments[key] = (
                torch.stack([torch.as_tensor(x) for x in value]) if is_traced else as_lengths(value)
            )
    return getattr(torch.ops.alignloss, name)(*bound.args, **bound.kwargs)
