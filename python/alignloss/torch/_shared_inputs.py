"""The CTC loss of many targets for each input, which `ctc_loss` reaches with `input_indices`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._binding import CTC, GATHER, LATTICE, SCATTER
from .._numpy.labels import InputIndices, check_length_shape
from ._autograd.operators import fake_saved, first_order
from ._autograd.reduction import reduce
from ._autograd.upload import on_device
from ._core import arguments, integers
from ._core.arguments import GivenLabels, Lengths
from ._core.errors import translated
from ._core.problem import Problem, batch_major, real_type
from ._fused.inputs import declarations


class _Inputs(NamedTuple):
    scores: Tensor
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    input_indices: Tensor
    for_gradient: bool
    blank: int
    from_logits: bool
    zero_infinity: bool
    backend: str
    wildcard: int | None = None
    wildcard_log_prob: float = 0.0


_OPTIONS = _Inputs._fields[_Inputs._fields.index("blank") :]


def shared_ctc_loss(
    scores: Tensor,
    labels: GivenLabels,
    input_indices: Lengths,
    reduction: str,
    options: dict[str, Any],
) -> Tensor:
    """For checked (T, N, C) scores."""
    arguments.check_reduction(reduction)
    arguments.check_tensor("targets", labels[0])
    indices = arguments.as_integer_tensor("input_indices", input_indices)
    if arguments.are_known(*scores.shape, *indices.shape):  # Before any copy.
        arguments.check_labels((labels[0], (), ()), (indices.numel(), len(scores), 1), False)
        arguments.check_labels((labels[0], (), ()), batch_major(scores.shape), scores.is_cuda)
    tensors = (*arguments.as_own_tensors(labels), arguments.own(indices))
    inputs = _Inputs(scores, *tensors, arguments.wants_gradient(scores), **options)
    losses = _forward(*inputs)[0]
    counts = on_device(inputs.target_lengths, losses.device) if reduction == "mean" else None
    return reduce(losses, reduction, counts)


def _problem(inputs: _Inputs) -> Problem:
    """The host groups the targets, so it waits for indices that are on a GPU."""
    scores, lengths = inputs.scores, inputs.input_lengths
    if scores.is_cuda:
        integers.refuse_capture_of([lengths, inputs.input_indices])
    with translated():
        shared = InputIndices(batch_major(scores.shape), integers.as_array(inputs.input_indices))
        check_length_shape("input_lengths", tuple(lengths.shape), scores.shape[1])
        if lengths.is_cuda:
            frames: Any = lengths[on_device(inputs.input_indices, lengths.device).long()]
        else:
            frames = shared.lengths_by_target(integers.as_array(lengths))
            frames = frames.tolist()
    labels = (inputs.targets, frames, inputs.target_lengths)
    options = {name: getattr(inputs, name) for name in _OPTIONS}
    return Problem(CTC, scores, labels, shape=shared.shape, **options, **shared.options)


def _losses(*given: Any) -> tuple[Tensor, Tensor]:
    inputs = _Inputs(*given)
    problem = _problem(inputs)
    losses = problem.new_loss()
    saved = problem.new_saved() if inputs.for_gradient else None
    problem.compute(GATHER | LATTICE, loss=losses, saved=saved)
    return losses, losses.new_empty(0, dtype=torch.uint8) if saved is None else saved


def _fake_losses(*given: Any) -> tuple[Tensor, Tensor]:
    inputs = _Inputs(*given)
    scores = inputs.scores
    losses = scores.new_empty(inputs.input_indices.numel(), dtype=real_type(scores))
    return losses, fake_saved(scores)


def _gradient(_: Sequence[bool], upstream: Tensor, saved: Tensor, *given: Any) -> list[Tensor]:
    inputs = _Inputs(*given)
    problem, gradient = _problem(inputs), inputs.scores.new_empty(inputs.scores.shape)
    if saved.numel():
        problem.compute(SCATTER, saved=saved, gradient=gradient, scale=upstream)
    else:  # The forward pass expected no gradient.
        stages = GATHER | LATTICE | SCATTER
        problem.compute(stages, loss=problem.new_loss(), gradient=gradient, scale=upstream)
    return [gradient]


_forward = first_order(
    "ctc_loss_of_shared_inputs",
    differentiable=declarations(_Inputs)[:1],
    others=declarations(_Inputs)[1:],
    kept=("saved",),
    forward=_losses,
    fake_forward=_fake_losses,
    backward=_gradient,
)
