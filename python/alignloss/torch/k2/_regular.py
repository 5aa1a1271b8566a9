"""The regular type is the core's RNN-T, which reads the logits in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._binding import BLANK_LABELS_LIKE_OTHERS, GATHER, LATTICE, RNNT, SCATTER
from .._autograd.operators import fake_saved, first_order
from .._core.problem import Problem, real_type
from ._boundary import Boundary


def regular_loss(
    logits: Tensor, labels: Tensor, nodes: Tensor, blank: int, box: Boundary, delay_penalty: float
) -> Tensor:
    """The losses from logits (B, T, r, C) at (B, T, r) `nodes`, with (B, S + 1) `labels`."""
    most = labels.shape[1] - 1
    s = box.s_begin + torch.arange(most, device=labels.device)
    targets = labels.gather(1, s.clamp(max=most))
    lengths = box.lengths()
    loss: Tensor = _forward(logits.flatten(0, 2), nodes, targets, *lengths, blank, delay_penalty)[0]
    if delay_penalty:  # The core counts frames from t_begin, and k2 from 0.
        loss = loss + delay_penalty / 2 * (box.t_begin[:, 0] * lengths[1]).to(loss.dtype)
    return loss


def _problem(rows: Tensor, nodes: Tensor, targets: Tensor, *rest: Any) -> Problem:
    input_lengths, target_lengths, blank, delay_penalty = rest
    return Problem(
        RNNT,
        rows,
        (targets, input_lengths, target_lengths),
        shape=[*nodes.shape[:2], targets.shape[1] + 1, rows.shape[1]],
        row_nodes=nodes.contiguous().flatten(),
        blank=blank,
        delay_penalty=delay_penalty,
        allow_blank_labels=BLANK_LABELS_LIKE_OTHERS,
    )


def _compute_loss(*inputs: Any) -> tuple[Tensor, Tensor]:
    problem = _problem(*inputs)
    loss, saved = problem.new_loss(), problem.new_saved()
    problem.compute(GATHER | LATTICE, loss=loss, saved=saved)
    return loss, saved


def _compute_gradient(
    _: Any, upstream: Tensor, saved: Tensor, rows: Tensor, *rest: Any
) -> list[Tensor]:
    gradient = rows.new_empty(rows.shape)
    _problem(rows, *rest).compute(SCATTER, saved=saved, gradient=gradient, scale=upstream)
    return [gradient]


def _fake_loss(rows: Tensor, nodes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(nodes.shape[0], dtype=real_type(rows)), fake_saved(rows)


_forward = first_order(
    "pruned_loss",
    differentiable=["Tensor rows"],
    others=(
        *("Tensor nodes", "Tensor targets", "Tensor input_lengths", "Tensor target_lengths"),
        *("int blank", "float delay_penalty"),
    ),
    kept=["saved"],
    forward=_compute_loss,
    fake_forward=_fake_loss,
    backward=_compute_gradient,
)
