"""The bare lattice for tensors: arc scores in, loss and arc occupancy out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._binding import ARCS, GATHER, LATTICE, SCATTER
from .._numpy.options import Steps, flat_steps
from ._autograd.operators import only, operator
from ._core import arguments
from ._core.arguments import Lengths
from ._core.errors import ArgumentError
from ._core.integers import without_targets
from ._core.problem import Problem, real_type


def lattice_loss(
    scores: Tensor,
    steps: Steps,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
) -> tuple[Tensor, Tensor]:
    """`alignloss.lattice_loss` on the CPU or a GPU. Only the loss is differentiable.

    It takes (N, T, U + 1, A) scores, and returns the (N,) losses and an occupancy like the scores.

    Examples:
        >>> import torch, alignloss.torch
        >>> scores = torch.zeros(1, 3, 2, 2)
        >>> loss, occupancy = alignloss.torch.lattice_loss(scores, [(1, 0), (0, 1)])
        >>> loss.neg().exp().round()  # With weights of 1, it counts the paths.
        tensor([3.])
    """
    return _solve(scores, steps, (input_lengths, target_lengths), best_path=False)


def lattice_align(
    scores: Tensor,
    steps: Steps,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
) -> tuple[Tensor, Tensor]:
    """`alignloss.lattice_align` on the CPU or a GPU. Only the log-weight is differentiable.

    It takes (N, T, U + 1, A) scores, and returns the (N,) log-weights and a mask like the scores.

    Examples:
        >>> import torch, alignloss.torch
        >>> scores = torch.zeros(1, 3, 2, 2)
        >>> scores[0, 1, 0, 1] = 2
        >>> log_weight, taken = alignloss.torch.lattice_align(scores, [(1, 0), (0, 1)])
        >>> log_weight, taken[0, :, 0, 1]
        (tensor([2.]), tensor([0., 1., 0.]))
    """
    loss, taken = _solve(scores, steps, (input_lengths, target_lengths), best_path=True)
    return 0 - loss, taken


def _solve(
    scores: Tensor,
    steps: Steps,
    given_lengths: tuple[Lengths | None, Lengths | None],
    best_path: bool,
) -> tuple[Tensor, Tensor]:
    arguments.check_scores("scores", scores, (4,), "(N, T, U + 1, A)")
    samples, frames, positions, arcs = scores.shape
    flat = flat_steps(steps, arcs, ArgumentError)
    arguments.check_labels((scores.new_empty(0), *given_lengths), scores.shape, scores.is_cuda)
    lengths = (
        torch.full((samples,), most, device=scores.device)
        if given is None
        else arguments.as_lengths(given)
        for given, most in zip(given_lengths, (frames, positions - 1))
    )
    shape = [samples, frames, positions]
    return arc_loss(scores.to(real_type(scores)), None, shape, flat, *lengths, best_path=best_path)


def arc_loss(
    scores: Tensor,
    row_nodes: Tensor | None,
    shape: list[int],
    steps: list[int],
    *lengths: Tensor,
    best_path: bool = False,
) -> tuple[Tensor, Tensor]:
    """With `row_nodes`, scores and occupancy are (rows, A), with as many rows for each sample."""
    loss, occupancy = _operator(scores, row_nodes, shape, steps, *lengths, best_path)
    return loss, occupancy.detach()


def _compute(
    scores: Tensor,
    row_nodes: Tensor | None,
    shape: list[int],
    steps: list[int],
    input_lengths: Tensor,
    target_lengths: Tensor,
    best_path: bool = False,
) -> tuple[Tensor, Tensor]:
    problem = Problem(
        ARCS,
        scores,
        without_targets(shape, input_lengths, target_lengths),
        shape=None if row_nodes is None else [*shape, scores.shape[-1]],
        row_nodes=row_nodes,
        arc_steps=steps,
        best_path=best_path,
    )
    loss, occupancy = problem.new_loss(), scores.new_empty(scores.shape)
    minus_one = torch.full_like(loss, -1)
    problem.compute(GATHER | LATTICE | SCATTER, loss=loss, gradient=occupancy, scale=minus_one)
    return loss, occupancy.abs_() if best_path else occupancy  # Its zeros may have a sign.


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor | None, of_occupancy: Tensor | None) -> Any:
    if of_occupancy is not None:  # Callers get it detached, so this is a second backward pass.
        raise RuntimeError("the lattice has no second derivative")
    if upstream is None:
        return only(ctx)
    (occupancy,) = ctx.saved_tensors
    samples = upstream.shape[0]  # `len` would fix the batch size in a compiled graph.
    by_sample = occupancy.reshape(samples, occupancy.numel() // max(samples, 1))
    # An arc that no path takes has no gradient, even if the upstream one is infinite.
    scale = torch.where((by_sample != 0) | upstream.isfinite()[:, None], -upstream[:, None], 0)
    return only(ctx, (by_sample * scale).view(occupancy.shape))


_operator = operator(
    "lattice_loss(Tensor scores, Tensor? row_nodes, SymInt[] shape, int[] steps, "
    "Tensor input_lengths, Tensor target_lengths, bool best_path=False) -> (Tensor, Tensor)",
    _compute,
    lambda scores, _, shape, *rest: (scores.new_empty(shape[0]), scores.new_empty(scores.shape)),
    _remember,
    _differentiate,
)
