"""Defines operators in `torch.ops.alignloss`. Stored graphs name them, so schemas only grow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import internals

Function = Callable[..., Any]
Gradients = Sequence[Tensor | None]

NO_SECOND_DERIVATIVE = "this loss has no second derivative in alignloss"


def _no_forward_mode(ctx: Any, *tangents: Any) -> None:
    raise NotImplementedError("this loss has no forward-mode derivative in alignloss")


def declare(schema: str, compute: Function, fake: Function) -> Any:
    """An operator with no derivative."""
    name, signature = schema.split("(", 1)
    qualified = f"alignloss::{name}"
    # A replayed graph would keep the lengths that the host read, and cannot wait for the GPU.
    tags = (torch.Tag.pt2_compliant_tag, *internals.NOT_IN_CUDA_GRAPHS)
    torch.library.define(qualified, f"({signature}", tags=tags)
    torch.library.impl(qualified, ("cpu", "cuda"), compute)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.alignloss, name).default


def operator(
    schema: str,
    compute: Function,
    fake: Function,
    remember: Function,
    differentiate: Function,
    jvp: Function = _no_forward_mode,
    by_hand: Function | None = None,
) -> Function:
    """The third to fifth function are `setup_context`, `backward` and `jvp` of an autograd one.

    `by_hand` answers a call of the result's `grad_fn`.
    """
    bare, name = declare(schema, compute, fake), schema.split("(")[0]
    torch.library.register_autograd(bare, differentiate, setup_context=remember)

    # The bare operator fails under torch.func.grad, and gives forward mode a silent zero.
    rules = {
        "forward": lambda *arguments: bare(*arguments),
        "setup_context": remember,
        "backward": lambda *arguments: differentiate(*arguments),  # The compiler takes no method.
        "jvp": jvp,
    }
    members = {"generate_vmap_rule": True} | {key: staticmethod(f) for key, f in rules.items()}
    wrapped: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    if by_hand:
        internals.make_nodes_callable(wrapped, by_hand)

    def call(*arguments: Any) -> Any:
        return bare(*arguments) if torch.compiler.is_compiling() else wrapped.apply(*arguments)

    return call


def first_order(
    name: str,
    *,
    differentiable: Sequence[str],
    others: Sequence[str],
    kept: Sequence[str],
    forward: Callable[..., tuple[Tensor, ...]],
    fake_forward: Callable[..., tuple[Tensor, ...]],
    backward: Callable[..., Gradients],
) -> Function:
    """Defines the two passes of an operator that has a gradient and no more, and returns the first.

    Args:
        differentiable, others: The inputs' declarations, with all tensors before the options.
        kept: The tensors that `forward` returns after its result, for `backward`.
        backward: Takes which gradients are wanted, the result's gradient, `kept` and the inputs.
    """
    inputs = (*differentiable, *others)
    tensors = sum(declaration.startswith("Tensor") for declaration in inputs)
    has_choice = len(differentiable) > 1  # Otherwise the schema has no `wanted`, and no tuple.

    def compute(*arguments: Any) -> tuple[Tensor, ...]:
        with torch.autocast(arguments[0].device.type, enabled=False):
            return forward(*arguments)

    def as_backward(gradients_of: Callable[..., Gradients]) -> Function:
        def run(*arguments: Any) -> Any:
            wanted, (upstream, *rest) = (
                arguments[0] if has_choice else [True],
                arguments[has_choice:],
            )
            results = tuple(
                upstream.new_empty(0) if gradient is None else gradient.to(x.dtype)
                for gradient, x in zip(gradients_of(wanted, upstream, *rest), rest[len(kept) :])
            )
            return results if has_choice else results[0]

        return run

    def real_gradients(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> Gradients:
        with torch.autocast(upstream.device.type, enabled=False):
            return backward(wanted, upstream, *rest)

    def fake_gradients(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> Gradients:
        pairs = zip(wanted, rest[len(kept) :])
        return [x.new_empty(x.shape) if is_wanted else None for is_wanted, x in pairs]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output[1:], *inputs[:tensors])
        ctx.options = inputs[tensors:]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> Gradients:
        if upstream is None:
            return only(ctx)
        arguments = (upstream, *ctx.saved_tensors, *ctx.options)
        if not has_choice:
            return only(ctx, backward_operator(*arguments))
        wanted = list(ctx.needs_input_grad[: len(differentiable)])
        gradients = zip(backward_operator(wanted, *arguments), wanted)
        return only(ctx, *(x if is_wanted else None for x, is_wanted in gradients))

    def refuse(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)

    def schema(name: str, inputs: Sequence[str], outputs: int) -> str:
        return f"{name}({', '.join(inputs)}) -> ({', '.join(['Tensor'] * outputs)})"

    leading = ["bool[] wanted"] * has_choice + [f"Tensor {x}" for x in ("upstream", *kept)]
    backward_operator = operator(
        schema(f"{name}_backward", [*leading, *inputs], len(differentiable)),
        as_backward(real_gradients),
        as_backward(fake_gradients),
        lambda ctx, inputs, output: None,
        refuse,
    )
    return operator(
        schema(name, inputs, 1 + len(kept)), compute, fake_forward, remember, differentiate
    )


def only(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of the first arguments, and None for the others."""
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def fake_saved(like: Tensor) -> Tensor:
    """`saved` as a compiler sees it. Only the core knows its size, and no other operator asks."""
    return like.new_empty(internals.unknown_size(like), dtype=torch.uint8)
