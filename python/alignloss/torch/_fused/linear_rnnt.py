"""The transducer loss of a joiner whose last layer it owns, and so can run on fewer nodes.

The forward pass multiplies a chunk of nodes at a time, and gathers a few numbers from each. The
backward pass multiplies again. Both leave out padding, and nodes that they can show no path to use.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._binding import CLEAR, GATHER, LATTICE, RNNT, SCATTER, TDT
from ..._numpy.options import as_durations
from ..._warnings import warn_of_blank_label
from .._autograd.operators import fake_saved, first_order
from .._autograd.reduction import reduce
from .._core import arguments
from .._core.arguments import Lengths
from .._core.errors import ArgumentError
from .._core.problem import Problem, real_type
from . import output_layer
from .bounds import bounding_arcs
from .hidden import (
    ACTIVATION_NAMES,
    HiddenLayer,
    HiddenRows,
    check_sides,
    draw_dropout_keys,
    dropout_gain,
    unpadded_rows,
)
from .skipping import used_nodes

# With fewer tokens, or fewer multiplications in a sample, bounds cost more than they save.
_BOUNDS_FROM_TOKENS, _BOUNDS_FROM_WORK = 128, 1 << 26
# True arcs in place of bounds move occupancy to the nodes around, so some of those are taken too.
_MARGIN = 2.0**-6
_ROUNDS = 4
_SMALLEST_LOSS = 2.0**-16  # Rounding errors of this are below the smallest occupancy that counts.


def linear_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    dropout: float = 0.0,
    blank: int = -1,
    reduction: str = "mean",
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """`rnnt_loss` of `linear(dropout(activation(encoder + predictor)), weight, bias)`.

    The logits are never held whole, and padding is never read.

    Args:
        encoder_out: (N, T, H).
        predictor_out: (N, U + 1, H).
        weight: (C, H).
        bias: (C,), or None.
        activation: "tanh", "relu", "gelu", "sigmoid", "silu" or "leaky_relu".
        negative_slope: That of "leaky_relu".
        dropout: The share of hidden units to drop. It always applies, so pass 0 to evaluate.
        durations: Makes it `tdt_loss`, with `sigma`. The last rows of `weight` score them.
    """
    arguments.check_reduction(reduction)
    inputs = {"encoder_out": encoder_out, "predictor_out": predictor_out}
    arguments.check_scores("encoder_out", encoder_out, (3,), "(N, T, H)")
    arguments.check_scores("predictor_out", predictor_out, (3,), "(N, U + 1, H)")
    check_sides(encoder_out, predictor_out)
    dtype = output_layer.check_layer(inputs, weight, bias)
    labels = (targets, logit_lengths, target_lengths)
    shape = (*encoder_out.shape[:2], predictor_out.shape[1], weight.shape[0])
    arguments.check_labels(labels, shape, weight.is_cuda)
    durations = None if durations is None else as_durations(durations, ArgumentError)
    if activation not in ACTIVATION_NAMES:
        raise ArgumentError(f"activation is {activation!r}, but must be one of {ACTIVATION_NAMES}")
    if not 0 <= dropout <= 1:
        raise ArgumentError(f"dropout is {dropout}, but must be from 0 to 1")
    if durations is None and sigma != 0:
        raise ArgumentError(f"sigma is {sigma}, but belongs to TDT, and so needs durations")
    loss, _, _ = linear_rnnt_operator(
        encoder_out,
        predictor_out,
        weight,
        bias,
        *arguments.as_own_tensors(labels),
        draw_dropout_keys(encoder_out, predictor_out) if dropout else None,
        dtype,
        activation,
        dropout,
        blank,
        durations,
        sigma,
        fastemit_lambda,
        delay_penalty,
        negative_slope,
        False,
    )
    return reduce(loss, reduction)


class _Joiner:
    """One pass over the operators' inputs."""

    def __init__(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        dropout_keys: Tensor | None,
        dtype: torch.dtype,
        activation: str,
        dropout: float,
        blank: int,
        durations: list[int] | None,
        sigma: float,
        fastemit_lambda: float,
        delay_penalty: float,
        negative_slope: float = 0.01,
        allow_blank_labels: bool = False,
    ) -> None:
        self._inputs = (encoder_out, predictor_out, weight, bias)
        self._labels = (targets, logit_lengths, target_lengths)
        self._options: dict[str, Any] = {
            "blank": blank,
            "durations": durations,
            "sigma": sigma,
            "fastemit_lambda": fastemit_lambda,
            "delay_penalty": delay_penalty,
        }
        self._kind = RNNT if durations is None else TDT
        self._hidden = HiddenLayer(
            encoder_out, predictor_out, activation, dropout, dropout_keys, negative_slope
        )
        self._layer = output_layer.OutputLayer(weight, bias, dtype, dropout_gain(dropout))
        logits, nodes = self._layer.no_rows()
        shape = (*self._hidden.shape, len(weight))
        self._problem = Problem(
            self._kind, logits, self._labels, shape=shape, row_nodes=nodes, **self._options
        )
        if allow_blank_labels:
            self._problem.admit_blank_labels(warn_of_blank_label)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, what the scatter needs, and the nodes that have a gradient."""
        saved = self._problem.new_saved().zero_()  # An operator's outputs repeat, gaps included.
        self._problem.compute(CLEAR, saved=saved)
        is_frame, is_position = unpadded_rows(*self._inputs[:2], *self._labels[1:])
        unknown = is_frame[:, :, None] & is_position[:, None]
        if self._gather_bounds(saved, unknown):
            for _ in range(_ROUNDS):
                solved = saved.clone()
                loss, occupancy, gradient_size = self._solve(solved)
                used = used_nodes(occupancy, gradient_size)
                if not (used & unknown).any():
                    return loss, solved, used
                chosen = (used | used_nodes(occupancy, gradient_size * _MARGIN)) & unknown
                self._gather(saved, chosen)
                unknown &= ~chosen
        self._gather(saved, unknown)
        loss, occupancy, gradient_size = self._solve(saved)
        return loss, saved, used_nodes(occupancy, gradient_size)

    def backward(
        self, wanted: Sequence[bool], upstream: Tensor, saved: Tensor, used: Tensor
    ) -> list[Tensor | None]:
        totals = output_layer.new_gradients(self._inputs, wanted)
        for nodes, rows, values, logits in self._chunks(used):
            chunk = self._problem.with_rows(logits, nodes)
            chunk.compute(SCATTER, saved=saved, gradient=logits, scale=upstream)
            gradient = self._layer.backpropagate(logits, values, totals[2:], any(wanted[:2]))
            if gradient is not None:
                self._hidden.backpropagate(nodes, rows, gradient, totals[:2])
        return totals

    def _gather_bounds(self, saved: Tensor, unpadded: Tensor) -> bool:
        """Gives every node upper bounds for arcs, if that can pay.

        On a GPU it cannot, as the host would have to wait for each round's choice of nodes.
        """
        weight = self._layer.weight
        tokens = len(weight) - len(self._options["durations"] or ())
        if (
            not weight.is_cpu
            or tokens < _BOUNDS_FROM_TOKENS
            or int(unpadded.sum()) * weight.numel() < _BOUNDS_FROM_WORK * len(unpadded)
        ):
            return False
        blank = self._options["blank"] % tokens
        arcs = bounding_arcs(self._hidden, self._layer, self._labels, blank, tokens)
        if arcs is None:
            return False
        labels = (torch.ones_like(self._labels[0]), *self._labels[1:])
        options = {**self._options, "blank": 0, "from_logits": False}
        Problem(self._kind, arcs, labels, **options).compute(GATHER, saved=saved)
        return True

    def _gather(self, saved: Tensor, chosen: Tensor) -> None:
        for nodes, _, _, logits in self._chunks(chosen):
            self._problem.with_rows(logits, nodes).compute(GATHER, saved=saved)

    def _solve(self, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss = self._problem.new_loss()
        occupancy = loss.new_empty(self._hidden.shape)
        self._problem.compute(LATTICE, loss=loss, saved=saved, occupancy=occupancy)
        # These options move the loss, which then says nothing of the gradient's size.
        is_moved = self._options["sigma"] or self._options["delay_penalty"]
        return loss, occupancy, loss.clamp(_SMALLEST_LOSS, _SMALLEST_LOSS if is_moved else 1)

    def _chunks(self, chosen: Tensor) -> Iterator[tuple[Tensor, HiddenRows, Tensor, Tensor]]:
        """Nodes, their hidden layer, that in the product's type, and their logits."""
        all_nodes = chosen.flatten().nonzero().flatten()  # The pass's one wait for a GPU.
        if not len(all_nodes):
            return
        weight = self._layer.weight
        most = output_layer.rows_per_chunk(
            weight.device, chosen.numel() // 20, weight.shape, weight.itemsize
        )
        chunks = all_nodes.tensor_split(-(-len(all_nodes) // most))
        self._layer.reserve(len(chunks[0]))
        for nodes in chunks:
            rows = self._hidden.at(nodes)
            values = rows.values.to(weight.dtype)
            yield nodes, rows, values, self._layer.logits(values)


def _fake_forward(encoder_out: Tensor, predictor_out: Tensor, *_: Any) -> tuple[Tensor, ...]:
    samples, frames, _width = encoder_out.shape
    return (
        encoder_out.new_empty(samples, dtype=real_type(encoder_out)),
        fake_saved(encoder_out),
        encoder_out.new_empty((samples, frames, predictor_out.shape[1]), dtype=torch.bool),
    )


def _backward(
    wanted: Sequence[bool], upstream: Tensor, saved: Tensor, used: Tensor, *inputs: Any
) -> list[Tensor | None]:
    return _Joiner(*inputs).backward(wanted, upstream, saved, used)


linear_rnnt_operator = first_order(
    "linear_rnnt_loss",
    differentiable=("Tensor encoder_out", "Tensor predictor_out", "Tensor weight", "Tensor? bias"),
    others=(
        *("Tensor targets", "Tensor logit_lengths", "Tensor target_lengths"),
        *("Tensor? dropout_keys", "ScalarType dtype", "str activation", "float dropout"),
        *("int blank", "int[]? durations", "float sigma", "float fastemit_lambda"),
        *("float delay_penalty", "float negative_slope=0.01", "bool allow_blank_labels=False"),
    ),
    kept=("saved", "used"),
    forward=lambda *inputs: _Joiner(*inputs).forward(),
    fake_forward=_fake_forward,
    backward=_backward,
)
