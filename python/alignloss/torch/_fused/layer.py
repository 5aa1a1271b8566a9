"""An output layer that runs on a chunk of rows at a time, for the losses that own theirs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import arguments
from .._core.errors import ArgumentError
from .._core.problem import real_type

# The least and the most that a chunk takes. A GPU wants few products.
CHUNK_BYTES = {"cpu": (8 << 20, 32 << 20), "cuda": (32 << 20, 512 << 20)}
_MOST_UNITS = 1 << 30
_CLASS_STEP = 8
_FEWEST_ROWS = 256  # A shorter product spends its time reading the weight.


def check_layer(inputs: dict[str, Tensor], weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the type that `torch.nn.functional.linear` would multiply in, autocast included."""
    for name, tensor in {**inputs, "weight": weight, "bias": bias}.items():
        if type(tensor).__name__ == "DTensor":
            raise ArgumentError(
                f"{name} is a DTensor. Under FSDP, call the layer after alignloss.torch.fuse, "
                'or pass its full_tensor(grad_placements=[Partial("avg")] * mesh.ndim). Without '
                "those placements the gradient is not averaged over the ranks. Under tensor "
                "parallelism, where all ranks have the same batch, pass its full_tensor()"
            )
    arguments.check_scores("weight", weight, (2,), "(C, H)")
    if arguments.are_known(weight.shape[1]) and weight.shape[1] > _MOST_UNITS:
        raise ArgumentError(f"weight has {weight.shape[1]} units, but may have {_MOST_UNITS}")
    for name, tensor in inputs.items():
        if tensor.shape[-1] != weight.shape[1]:
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but weight is (C, H) = "
                f"{tuple(weight.shape)}, so its last size must be {weight.shape[1]}"
            )
    if bias is not None:
        arguments.check_scores("bias", bias, (1,), "(C,)")
        if bias.shape[0] != weight.shape[0]:
            raise ArgumentError(f"bias has {len(bias)} classes, but weight has {len(weight)}")
        inputs = {**inputs, "bias": bias}
    for name, tensor in inputs.items():
        if tensor.device != weight.device:
            raise ArgumentError(f"{name} is on {tensor.device}, but weight is on {weight.device}")
        if _product_type(tensor) != _product_type(weight):
            raise ArgumentError(f"{name} has type {tensor.dtype}, but weight has {weight.dtype}")
    return _product_type(weight)


def _product_type(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    if device != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def rows_per_chunk(
    device: torch.device, allowed_rows: int, weight_shape: Sequence[int], size: int
) -> int:
    """How many rows to multiply at once, in about the memory of `allowed_rows` rows of logits."""
    classes, width = weight_shape
    least, most = CHUNK_BYTES[device.type]
    budget = min(max(allowed_rows * classes * size, least), most)
    return max(budget // (max(classes + 2 * width, 1) * size), _FEWEST_ROWS)


def new_gradients(inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Zeros to sum in, never in half precision."""
    return [
        x.new_zeros(x.shape, dtype=real_type(x)) if x is not None and is_wanted else None
        for x, is_wanted in zip(inputs, wanted)
    ]


class OutputLayer:
    """`gain * hidden @ weight.T + bias`, multiplied in `dtype`.

    The fastest products on a GPU or in half precision need rows that are aligned to 16 bytes. There
    the weight, the bias and each row of logits go on past the `classes`, with zeros.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gain: float = 1.0
    ) -> None:
        self.classes, self.gain = len(weight), gain
        is_aligned = weight.is_cuda or dtype.itemsize == 2
        padding = -self.classes % _CLASS_STEP if is_aligned else 0
        self.weight = _padded(weight, padding, dtype)
        self.bias = None if bias is None else _padded(bias, padding, dtype)
        self.buffer = self.new_rows(0)

    def new_rows(self, rows: int) -> Tensor:
        return self.weight.new_empty((rows, len(self.weight)))

    def reserve(self, rows: int) -> None:
        if rows > len(self.buffer):
            self.buffer = self.new_rows(rows)

    def clear_padding(self, rows: Tensor) -> None:
        if len(self.weight) > self.classes:
            rows[:, self.classes :].zero_()

    def no_rows(self) -> tuple[Tensor, Tensor]:
        """Logits and their nodes, for a problem whose rows come later."""
        return self.buffer[:0], self.weight.new_empty(0, dtype=torch.int64)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Without `out`, they are valid until the next call."""
        logits = self.buffer[: len(hidden)] if out is None else out
        start, beta = (logits, 0) if self.bias is None else (self.bias, 1)
        return torch.addmm(start, hidden, self.weight.T, beta=beta, alpha=self.gain, out=logits)


def _padded(values: Tensor, padding: int, dtype: torch.dtype) -> Tensor:
    if not padding:
        return values.to(dtype)
    padded = values.new_empty((len(values) + padding, *values.shape[1:]), dtype=dtype)
    padded[: len(values)].copy_(values)
    padded[len(values) :].zero_()
    return padded


def add_to_layer(
    weight_total: Tensor | None,
    bias_total: Tensor | None,
    gradient: Tensor,
    hidden: Tensor,
    shrinkage: float = 1,
) -> None:
    """Sums a layer's gradients, from some rows of its input and of its logits' gradient.

    In half precision, the product is rounded at `shrinkage` times its size.
    """
    if bias_total is not None:
        bias_total += gradient.sum(0, dtype=bias_total.dtype)[: len(bias_total)]
    if weight_total is not None and weight_total.dtype == gradient.dtype:
        weight_total.addmm_(gradient.T[: len(weight_total)], hidden)
    elif weight_total is not None:
        product = transposed_product(gradient, hidden, shrinkage)
        weight_total.add_(product[: len(weight_total)], alpha=1 / shrinkage)


def transposed_product(gradient: Tensor, hidden: Tensor, factor: float) -> Tensor:
    """`factor * gradient.T @ hidden`, which is rounded only at the end."""
    product = gradient.new_empty((gradient.shape[1], hidden.shape[1]))
    return product.addmm_(gradient.T, hidden, beta=0, alpha=factor)
