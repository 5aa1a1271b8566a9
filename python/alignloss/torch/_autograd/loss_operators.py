"""A loss as operators, for compilers, exported programs, transforms and higher derivatives.

The forward operator runs the gather and the lattice and returns their small result; the backward
operator runs the scatter, so the gradient is written once, already scaled. `inputs` below are the
scores, the targets, both lengths and then the options.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._binding import GATHER, LATTICE, SCATTER
from ..._warnings import warn_of_blank_label
from .._core.arguments import check_labels
from .._core.integers import Labels, as_array
from .._core.problem import Problem, batch_major, new_gradient, real_type
from .internals import seen_by_outer_jvp
from .operators import NO_SECOND_DERIVATIVE, fake_saved, only, operator

HessianProduct = Callable[..., NDArray[Any]]

_TENSORS = "Tensor scores, Tensor targets, Tensor input_lengths, Tensor target_lengths"
_NO_THIRD_DERIVATIVE = "alignloss's losses have no third derivative"


class Operators:
    """`forward(for_gradient, *inputs)` and `backward(upstream, saved, *inputs)`."""

    def __init__(self, name: str, kind: int, options: str, hessian: HessianProduct | None) -> None:
        self._kind, self._hessian_product = kind, hessian
        declared = (option.split()[1].partition("=") for option in options.split(", "))
        self.defaults = {key: ast.literal_eval(value or "None") for key, _, value in declared}
        inputs = f"{_TENSORS}, {options}"
        self.forward = operator(
            f"{name}(bool for_gradient, {inputs}) -> (Tensor, Tensor)",
            self._compute_loss,
            _fake_loss,
            lambda ctx, inputs, output: _remember(ctx, (output[1],), inputs[1:]),
            self._loss_vjp,
            self._loss_jvp,
            lambda ctx, upstream: self.backward_by_hand(upstream, *ctx.saved_tensors, *ctx.options),
        )
        self._backward = operator(
            f"{name}_backward(Tensor upstream, Tensor saved, {inputs}) -> Tensor",
            self._compute_gradient,
            lambda upstream, saved, scores, *_: new_gradient(scores),
            lambda ctx, inputs, output: _remember(ctx, inputs[:2], inputs[2:]),
            self._gradient_vjp,
            self._gradient_jvp,
        )
        self.bare_forward = getattr(torch.ops.alignloss, name).default
        self.bare_backward = getattr(torch.ops.alignloss, f"{name}_backward").default
        if hessian:
            self._hessian = operator(
                f"{name}_hessian_product(Tensor vector, {inputs}) -> Tensor",
                self._compute_hessian_product,
                lambda vector, scores, *_: scores.new_empty(scores.shape),
                lambda ctx, inputs, output: _remember(ctx, (), inputs[1:]),
                self._hessian_vjp,
                self._hessian_jvp,
            )

    def backward(self, upstream: Tensor, saved: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        if not self._hessian_product:
            scores = _as_constant(scores, NO_SECOND_DERIVATIVE)
        gradient: Tensor = self._backward(upstream, saved, scores, *rest)
        return gradient

    def backward_by_hand(self, upstream: Tensor, saved: Tensor, *inputs: Any) -> Tensor:
        """For programs that call a loss's `grad_fn`, as FunASR and ESPnet do.

        They drop the samples whose gradient is not finite. So here, and only here, a sample whose
        loss is infinite gets PyTorch's NaN.
        """
        is_impossible = self.forward(False, inputs[0].detach(), *inputs[1:])[0].isinf()
        gradient = self.backward(upstream, saved, *inputs)
        return gradient.masked_fill(_by_sample(is_impossible, gradient), math.nan)

    def problem(self, scores: Tensor, labels: Labels, options: dict[str, Any]) -> Problem:
        problem = Problem(self._kind, scores, labels, **options)
        if options.get("allow_blank_labels"):
            problem.admit_blank_labels(warn_of_blank_label)
        return problem

    def saved_size(self, like: Tensor, *rest: Any) -> int:
        """For scores with this shape, type and device."""
        row = torch.empty(like.shape[-1], dtype=like.dtype, device=like.device)
        return self._problem(row.expand(like.shape), *rest).saved_size()

    def _problem(self, scores: Tensor, *rest: Any) -> Problem:
        check_labels(rest[:3], batch_major(scores.shape), scores.is_cuda)  # A graph has not.
        return self.problem(scores, rest[:3], self.named(rest[3:]))

    def named(self, options: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out trailing options that have their defaults."""
        return self.defaults | dict(zip(self.defaults, options))

    def _compute_loss(self, for_gradient: bool, *inputs: Any) -> tuple[Tensor, Tensor]:
        problem = self._problem(*inputs)
        loss = problem.new_loss()
        saved = problem.new_saved() if for_gradient else None
        problem.compute(GATHER | LATTICE, loss=loss, saved=saved)
        return loss, loss.new_empty(0, dtype=torch.uint8) if saved is None else saved

    def _compute_gradient(self, upstream: Tensor, saved: Tensor, *inputs: Any) -> Tensor:
        problem, gradient = self._problem(*inputs), new_gradient(inputs[0])
        if saved.numel():
            problem.compute(SCATTER, saved=saved, gradient=gradient, scale=upstream)
        else:  # The forward pass expected no gradient.
            loss = problem.new_loss()
            problem.compute(
                GATHER | LATTICE | SCATTER, loss=loss, gradient=gradient, scale=upstream
            )
        return gradient

    def _compute_hessian_product(self, vector: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        assert self._hessian_product
        arrays = map(as_array, (scores, vector, *rest[:3]))
        product = self._hessian_product(*arrays, **self.named(rest[3:]))
        return torch.from_numpy(product).to(scores)

    def _loss_vjp(self, ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return only(ctx)
        return only(ctx, None, self.backward(upstream, *ctx.saved_tensors, *ctx.options))

    def _loss_jvp(self, ctx: Any, _: None, tangent: Tensor, *__: Any) -> tuple[Tensor, None]:
        with seen_by_outer_jvp() as as_seen:
            return self._slopes(tangent, *_recall(ctx, as_seen)), None

    def _gradient_vjp(self, ctx: Any, vector: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream, saved, *inputs = ctx.saved_tensors + ctx.options
        to_upstream = to_scores = None
        if vector is not None and ctx.needs_input_grad[0]:
            to_upstream = self._slopes(vector, saved, *inputs)
        if vector is not None and ctx.needs_input_grad[2] and self._hessian_product:
            to_scores = self._curvature(_by_sample(upstream, vector) * vector, *inputs)
        return only(ctx, to_upstream, None, to_scores)

    def _gradient_jvp(self, ctx: Any, *tangents: Any) -> Tensor:
        with seen_by_outer_jvp() as as_seen:
            upstream, saved, *inputs = _recall(ctx, as_seen)
            terms = [] if tangents[0] is None else [self.backward(tangents[0], saved, *inputs)]
            if tangents[2] is not None:
                vector = _by_sample(upstream, tangents[2]) * tangents[2]
                terms.append(self._curvature(vector, *inputs))
            return sum(terms[1:], terms[0])

    # The product is linear in the vector, and symmetric.
    def _hessian_vjp(self, ctx: Any, vector: Tensor | None) -> tuple[Tensor | None, ...]:
        if vector is None or not ctx.needs_input_grad[0]:
            return only(ctx)
        return only(ctx, self._curvature(vector, *ctx.saved_tensors, *ctx.options))

    def _hessian_jvp(self, ctx: Any, vector: Tensor, *_: Any) -> Tensor:
        with seen_by_outer_jvp() as as_seen:
            return self._curvature(vector, *_recall(ctx, as_seen))

    def _slopes(self, direction: Tensor, saved: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        """The derivative of each sample's loss along `direction`."""
        real, others = real_type(scores), (0, 2) if scores.dim() == 3 else (1, 2, 3)
        ones = torch.ones(_samples(scores), dtype=real, device=scores.device)
        gradient = self.backward(ones, saved, scores, *rest)
        # Padding and masked scores may move in any way.
        direction = direction.where(direction.isfinite() | (gradient != 0), 0)
        return (gradient.to(real) * direction).sum(others)

    def _curvature(self, vector: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        if not self._hessian_product:
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        product: Tensor = self._hessian(vector, _as_constant(scores, _NO_THIRD_DERIVATIVE), *rest)
        return product


def _samples(scores: Tensor) -> int:
    return scores.shape[1 if scores.dim() == 3 else 0]


def _by_sample(values: Tensor, scores: Tensor) -> Tensor:
    return values[:, None] if scores.dim() == 3 else values[:, None, None, None]


def _fake_loss(for_gradient: bool, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    saved = fake_saved(scores) if for_gradient else scores.new_empty(0, dtype=torch.uint8)
    return scores.new_empty(_samples(scores), dtype=real_type(scores)), saved


def _remember(ctx: Any, first: Sequence[Tensor], inputs: Sequence[Any]) -> None:
    ctx.save_for_backward(*first, *inputs[:4])
    ctx.save_for_forward(*first, *inputs[:4])
    ctx.options = inputs[4:]
    ctx.set_materialize_grads(False)


def _recall(ctx: Any, as_seen: Callable[[Tensor], Tensor]) -> list[Any]:
    return [*map(as_seen, ctx.saved_tensors), *ctx.options]


class _Constant(torch.autograd.Function):
    """The identity, which raises if differentiated.

    An operator that raised would do so even where only its other arguments' gradients are wanted,
    as in `torch.autograd.functional.jvp` and `hvp`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(scores: Tensor, message: str) -> Tensor:
        return scores.view_as(scores)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError(ctx.message)

    jvp = backward


def _as_constant(scores: Tensor, message: str) -> Tensor:
    if torch.compiler.is_compiling():  # Compiled graphs refuse a second derivative themselves.
        return scores
    constant: Tensor = _Constant.apply(scores, message)
    return constant
