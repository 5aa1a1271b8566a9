"""A loss with its gradient attached, by the quickest of three routes that can serve the call.

1. Plain tensors in the usual forms go through compiled code: host.pyx.
2. Other plain tensors go through direct.py.
3. Whatever a compiler, mode or transform must see goes through loss_operators.py, which is slow.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ... import _binding
from ..._warnings import warn_of_blank_label
from .._core import arguments, integers
from .._core.arguments import GivenLabels
from .._core.errors import ArgumentError
from .._core.problem import DTYPES, batch_major
from .._core.unevaluated import Unevaluated
from . import host, internals
from .direct import DirectCall
from .loss_operators import HessianProduct, Operators
from .reduction import reduce, spread
from .upload import on_device

# A checkpoint's two runs must save the same tensors, though only one may have met a stand-in.
_OBSERVERS = (*internals.OBSERVERS, internals.saving_hooks)
host.configure(torch, DTYPES, _OBSERVERS, ArgumentError, warn_of_blank_label, integers)


class Loss:
    """Describes a loss on (T, N, C) or (N, T, U + 1, C) scores, and defines its operators.

    Args:
        options: The part of an operator's schema that lists them, by the binding's names.
        scores: Their name and their shape, for messages.
        mean_per_label: The mean first divides each loss by its target's length.
        hessian: Takes arrays of scores, a vector, targets and both lengths, and the options.
    """

    def __init__(
        self,
        name: str,
        kind: int,
        options: str,
        *,
        scores: tuple[str, str] = ("logits", "(N, T, U + 1, C)"),
        mean_per_label: bool = False,
        hessian: HessianProduct | None = None,
    ) -> None:
        self.operators = Operators(name, kind, options, hessian)
        self._kind, self._scores, self._mean_per_label = kind, scores, mean_per_label

    def compute(
        self,
        scores: Tensor,
        labels: GivenLabels,
        reduction: str,
        options: dict[str, Any],
        recompute: bool = False,
    ) -> Tensor:
        """With `recompute`, a graph keeps nothing of unknown size for its backward pass."""
        is_plain = not is_dynamo_compiling() and host.are_plain(scores, *labels)
        if is_plain and (
            call := host.describe(
                self._kind, scores, labels, reduction, self._mean_per_label, options
            )
        ):
            return host.run(_record, scores, (call, self, reduction, options))

        if isinstance(scores, Unevaluated):
            loss: Tensor = self._on_stand_in(scores, labels, reduction, options, recompute)
            return loss
        return self._by_slower_route(is_plain, scores, labels, reduction, options, recompute)

    @internals.never_compiled
    def _on_stand_in(
        self, scores: Unevaluated, labels: GivenLabels, reduction: str, *rest: Any
    ) -> Tensor:
        scores.expected_reduction = reduction
        return self._by_slower_route(False, scores, labels, reduction, *rest)

    def _by_slower_route(
        self,
        is_plain: bool,
        scores: Tensor,
        labels: GivenLabels,
        reduction: str,
        options: dict[str, Any],
        recompute: bool,
    ) -> Tensor:
        arguments.check_reduction(reduction)
        batch = self.batched(scores)
        if batch.dim() != scores.dim():
            loss = self.compute(batch, labels, reduction, options, recompute)
            return loss[0] if reduction == "none" else loss
        arguments.check_labels(labels, batch_major(scores.shape), scores.is_cuda)

        is_per_label = reduction == "mean" and self._mean_per_label
        if is_plain and not is_compiling():
            direct = DirectCall(self.operators, scores, labels, options)
            losses = host.run(_record, scores, (direct, self, "none", options))
            counts = direct.label_counts() if is_per_label else None
        else:
            inputs = self._operator_inputs(scores, labels, options)
            keeps = arguments.wants_gradient(scores) and not recompute
            losses, _ = self.operators.forward(keeps, *inputs)
            counts = on_device(inputs[3], losses.device) if is_per_label else None
        return reduce(losses, reduction, counts)

    def batched(self, scores: Tensor) -> Tensor:
        """Checks the scores. CTC's may lack the batch's dimension."""
        ranks = (2, 3) if self._kind == _binding.CTC else (4,)
        arguments.check_scores(self._scores[0], scores, ranks, self._scores[1])
        return scores.unsqueeze(1) if scores.dim() == 2 else scores

    def backward_by_operators(self, ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        """For a fast route's backward pass that is itself differentiated, batched or traced."""
        return self.operators.backward(*self._backward_inputs(ctx, upstream)), None

    def backward_by_hand(self, ctx: Any, upstream: Tensor) -> Tensor:
        return self.operators.backward_by_hand(*self._backward_inputs(ctx, upstream))

    def _backward_inputs(self, ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        call, _, reduction, options = ctx.request
        scores, saved = ctx.saved_tensors[:2]
        inputs = self._operator_inputs(scores, call.labels(), options)
        counts = on_device(inputs[3], scores.device)
        each = spread(upstream, len(counts), reduction, counts if self._mean_per_label else None)
        return each, scores.new_empty(0, dtype=torch.uint8) if saved is None else saved, *inputs

    def _operator_inputs(
        self, scores: Tensor, labels: GivenLabels, options: dict[str, Any]
    ) -> tuple[Any, ...]:
        values = [options.get(name, default) for name, default in self.operators.defaults.items()]
        return scores, *arguments.as_own_tensors(labels), *values


class _FastRoute(torch.autograd.Function):
    """Attaches the gradient for the first two routes. `host.backward` takes the plain cases."""

    forward = staticmethod(host.forward)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.request[1].backward_by_operators(ctx, upstream)


_record = internals.quick_apply(_FastRoute, host.backward)
internals.make_nodes_callable(_FastRoute, lambda ctx, x: ctx.request[1].backward_by_hand(ctx, x))
