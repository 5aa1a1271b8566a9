"""A joiner's hidden layer, `dropout(activation(encoder + predictor))`, at chosen lattice nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._numpy.labels import check_length_shape
from .._autograd.upload import on_device
from .._core.errors import ArgumentError, translated

aten = torch.ops.aten


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]  # May overwrite its argument.
    chain: Callable[[Tensor, Tensor, Tensor], Tensor]  # Of the gradient, the input and the output.


ACTIVATIONS = {
    "tanh": Activation(torch.tanh_, lambda g, _, y: aten.tanh_backward(g, y, grad_input=g)),
    "relu": Activation(torch.relu_, lambda g, _, y: aten.threshold_backward(g, y, 0, grad_input=g)),
    "gelu": Activation(aten.gelu, lambda g, x, _: aten.gelu_backward(g, x, grad_input=g)),
    "sigmoid": Activation(
        torch.sigmoid_, lambda g, _, y: aten.sigmoid_backward(g, y, grad_input=g)
    ),
    "silu": Activation(aten.silu, lambda g, x, _: aten.silu_backward(g, x, grad_input=g)),
}
ACTIVATION_NAMES = (*ACTIVATIONS, "leaky_relu")


def _leaky_relu(slope: float) -> Activation:
    return Activation(
        lambda x: aten.leaky_relu(x, slope),
        lambda g, x, _: aten.leaky_relu_backward(g, x, slope, False, grad_input=g),
    )


def check_sides(encoder_out: Tensor, predictor_out: Tensor) -> None:
    if encoder_out.dim() != 3 or predictor_out.dim() != 3 or len(encoder_out) != len(predictor_out):
        raise ArgumentError(
            f"encoder_out and predictor_out have shapes {tuple(encoder_out.shape)} and "
            f"{tuple(predictor_out.shape)}, but must be (N, T, H) and (N, U + 1, H)"
        )


def unpadded_rows(
    encoder_out: Tensor, predictor_out: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, T) and (N, U + 1): true for the frames and positions that some node reads."""
    device = encoder_out.device
    with translated():
        check_length_shape("logit_lengths", tuple(logit_lengths.shape), len(encoder_out))
        check_length_shape("target_lengths", tuple(target_lengths.shape), len(encoder_out))
    frames, labels = (on_device(x, device)[:, None] for x in (logit_lengths, target_lengths))
    t, u = (torch.arange(side.shape[1], device=device) for side in (encoder_out, predictor_out))
    return t < frames, (u <= labels) & (frames > 0)


def draw_dropout_keys(encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
    """An odd random number for each hidden unit, and then one for each node.

    A node keeps a unit if their keys' product modulo 2^32 is large, which is multiply-shift hashing
    (Dietzfelbinger et al. 1997). So its mask does not depend on which other nodes are computed.
    """
    samples, frames, width = encoder_out.shape
    size = (width + samples * frames * predictor_out.shape[1],)
    return torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=encoder_out.device) | 1


def dropout_mask(node_keys: Tensor, unit_keys: Tensor, dropout: float) -> Tensor:
    """1 for the units that are kept, and 0 for the others."""
    return (node_keys * unit_keys).ge_(min(round(dropout * 2**32), 2**32 - 1) - 2**31)


def dropout_gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0


class HiddenRows(NamedTuple):
    """The layer's values at some nodes, and what its backward pass needs."""

    values: Tensor
    before_activation: Tensor
    before_dropout: Tensor
    mask: Tensor | None


class HiddenLayer:
    """Node (n, t, u) has the number (n * T + t) * (U + 1) + u. Dropout's gain is left out."""

    def __init__(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        activation: str,
        dropout: float,
        dropout_keys: Tensor | None,
        negative_slope: float = 0.01,
    ) -> None:
        dtype = torch.promote_types(encoder_out.dtype, predictor_out.dtype)
        self._encoded = encoder_out.to(dtype).contiguous()
        self._predicted = predictor_out.to(dtype).contiguous()
        self._activation = ACTIVATIONS.get(activation) or _leaky_relu(negative_slope)
        self._dropout = dropout
        self._keys = dropout_keys
        self.shape = (*encoder_out.shape[:2], predictor_out.shape[1])

    def at(self, nodes: Tensor) -> HiddenRows:
        encoder_rows, predictor_rows = self._side_rows(nodes)
        sums = self._encoded.flatten(0, 1).index_select(0, encoder_rows)
        sums += self._predicted.flatten(0, 1).index_select(0, predictor_rows)
        return self._activate(sums, lambda keys: keys[nodes])

    def block(self, sample: int, frames: slice, positions: int) -> Tensor:
        """(positions, frames, H): the values at a rectangle of nodes, which needs no indexing."""
        sums = self._predicted[sample, :positions, None] + self._encoded[sample, frames]
        return self._activate(
            sums, lambda keys: keys.view(self.shape)[sample, frames, :positions].T.contiguous()
        ).values

    def backpropagate(
        self, nodes: Tensor, rows: HiddenRows, gradient: Tensor, totals: list[Tensor | None]
    ) -> None:
        """Adds to those of the two sides' gradients that are wanted. Overwrites `gradient`."""
        gradient = gradient.to(rows.values.dtype)
        if rows.mask is not None:
            gradient *= rows.mask
        gradient = self._activation.chain(gradient, rows.before_activation, rows.before_dropout)
        for total, side_rows in zip(totals, self._side_rows(nodes)):
            if total is not None:
                gradient = gradient.to(total.dtype)
                total.flatten(0, 1).index_add_(0, side_rows, gradient)

    def _side_rows(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        _, frames, positions = self.shape
        encoder_rows = nodes // positions
        return encoder_rows, encoder_rows // frames * positions + nodes % positions

    def _activate(self, sums: Tensor, choose_keys: Callable[[Tensor], Tensor]) -> HiddenRows:
        activated = self._activation.apply(sums)
        if self._keys is None:
            return HiddenRows(activated, sums, activated, None)
        width = sums.shape[-1]
        node_keys = choose_keys(self._keys[width:])[..., None]
        mask = dropout_mask(node_keys, self._keys[:width], self._dropout).to(sums.dtype)
        return HiddenRows(activated * mask, sums, activated, mask)
