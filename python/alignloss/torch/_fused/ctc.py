"""The CTC loss of an output layer that it owns, and runs on a few samples at a time.

A sample's gradient needs only its own logits. So where the reduction fixes the samples' weights,
the forward pass makes the gradients while those logits are at hand, and no product runs twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._binding import CLEAR, CTC, GATHER, LATTICE, SCATTER
from ..._warnings import warn_of_blank_label
from .._autograd.operators import first_order
from .._autograd.reduction import reduce, spread
from .._autograd.upload import on_device
from .._core import arguments
from .._core.arguments import Lengths
from .._core.problem import Problem, real_type
from . import layer
from .inputs import Backward, declarations

_MOST_SAMPLE_BYTES = 256 << 20  # A sample with more logits is cut in chunks, at one more product.


class Inputs(NamedTuple):
    """In the operators' order. The options that are missing here cannot be fused."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    early: list[bool]  # Which gradients the forward pass makes.
    dtype: torch.dtype  # Of the products.
    reduction: str
    blank: int
    zero_infinity: bool
    allow_blank_labels: bool = False


DIFFERENTIABLE = 3  # So many come first.


def linear_ctc_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`ctc_loss` of `linear(hidden, weight, bias).log_softmax(-1)`.

    The logits are never held whole, and padded frames are never read.

    The targets, the lengths, the other options and the result are those of `ctc_loss`.

    Args:
        hidden: (T, N, H), or (T, H) for one sample.
        weight: (C, H).
        bias: (C,), or None.

    Examples:
        >>> import torch, alignloss.torch
        >>> hidden, weight = torch.randn(3, 1, 8), torch.zeros(2, 8)
        >>> alignloss.torch.linear_ctc_loss(hidden, weight, None, torch.tensor([[1]]), [3], [1])
        tensor(0.2877)
    """
    arguments.check_reduction(reduction)
    arguments.check_scores("hidden", hidden, (2, 3), "(T, N, H) or (T, H)")
    dtype = layer.check_layer({"hidden": hidden}, weight, bias)
    batch = hidden if hidden.dim() == 3 else hidden.unsqueeze(1)
    labels = (targets, input_lengths, target_lengths)
    arguments.check_labels(labels, (batch.shape[1], batch.shape[0], weight.shape[0]), batch.is_cuda)
    wanted = [x is not None and arguments.wants_gradient(x) for x in (batch, weight, bias)]
    targets, frames, counts = arguments.as_own_tensors(labels)
    inputs = Inputs(
        hidden=batch,
        weight=weight,
        bias=bias,
        targets=targets,
        input_lengths=frames,
        target_lengths=counts,
        early=_early(dtype, reduction, wanted),
        dtype=dtype,
        reduction=reduction,
        blank=blank,
        zero_infinity=zero_infinity,
    )
    loss: Tensor = _forward(*inputs)[0]
    return loss if hidden.dim() == 3 else loss.reshape(())


def passes(inputs: Inputs, reduction: str, wanted: Sequence[bool]) -> tuple[Tensor, Backward]:
    """Each sample's loss and the backward pass, where autograd and autocast are off.

    `reduction` is only what the caller is expected to do. Any weights of the samples are right.
    """
    early = _early(inputs.dtype, reduction, wanted)
    batch = _Batch(inputs._replace(reduction=reduction, early=early))
    one = inputs.hidden.new_ones((), dtype=real_type(inputs.hidden))
    expected = batch.weights(one)
    losses, made = batch.run(expected, early)

    def backward(upstream: Tensor) -> Sequence[Tensor | None]:
        factors = upstream / expected
        factor = factors[:1].sum()
        # The two sides of a mean's division are rounded in different orders.
        if any(early) and torch.allclose(factors, factor, 4 * torch.finfo(one.dtype).eps, 0):
            return [None if x is None else _scaled(x, factor) for x in made]
        return _Batch(inputs).run(upstream, wanted)[1]

    return losses, backward


def _early(dtype: torch.dtype, reduction: str, wanted: Sequence[bool]) -> list[bool]:
    """A float16 gradient would underflow without the scale that comes with the backward pass."""
    return [x and reduction != "none" and dtype != torch.float16 for x in wanted]


class _Batch:
    """One pass over the operators' inputs."""

    def __init__(self, inputs: Inputs) -> None:
        hidden, weight, dtype, reduction = (
            inputs.hidden,
            inputs.weight,
            inputs.dtype,
            inputs.reduction,
        )
        self._allows_blank_labels = inputs.allow_blank_labels
        self._inputs = (hidden, weight, inputs.bias)
        self._early, self._dtype, self._reduction = inputs.early, dtype, reduction
        self._options: dict[str, Any] = {
            "blank": inputs.blank,
            "zero_infinity": inputs.zero_infinity,
        }
        self._layer = layer.OutputLayer(weight, inputs.bias, dtype)
        frames, samples, _ = hidden.shape
        labels = _on_host((inputs.targets, inputs.input_lengths, inputs.target_lengths))
        self._problem(labels, samples).validate()  # Now, so that errors number samples rightly.
        self._targets, self._frames, self._labels = labels[0], labels[1].long(), labels[2].long()
        self._divisors = on_device(self._labels, hidden.device) if reduction == "mean" else None
        self._chunk_rows = layer.rows_per_chunk(
            weight.device, frames * samples // 7, weight.shape, dtype.itemsize
        )

    def forward(self) -> tuple[Tensor, ...]:
        hidden = self._inputs[0]
        scale = self.weights(hidden.new_ones((), dtype=real_type(hidden)))
        losses, gradients = self.run(scale, self._early)
        loss = reduce(losses, self._reduction, self._divisors)
        return loss, *(loss.new_empty(0) if x is None else x for x in gradients)

    def backward(self, upstream: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        return self.run(self.weights(upstream), wanted)[1]

    def weights(self, upstream: Tensor) -> Tensor:
        """Each sample's part of the reduced loss's gradient."""
        return spread(upstream, len(self._labels), self._reduction, self._divisors)

    def run(self, scale: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, list[Tensor | None]]:
        """Each sample's loss, and the gradients of their sum with these weights."""
        hidden, weight, _ = self._inputs
        losses = scale.new_empty(scale.shape)
        gradients = layer.new_gradients(self._inputs, wanted)
        longest = int(self._frames.max()) if len(scale) else 0
        most_rows = _MOST_SAMPLE_BYTES // max(len(weight) * self._dtype.itemsize, 1)
        rows = min(max(self._chunk_rows, min(longest, most_rows)), int(self._frames.sum()))
        self._layer.reserve(rows)
        for group, labels in self._groups(rows):
            problem = self._problem(labels, len(labels[1]))
            chunks = _unpadded_nodes(labels[1], len(hidden), hidden.device).split(max(rows, 1))
            self._run_group(problem, group, chunks, losses[group], scale[group], gradients)
        return losses, gradients

    def _run_group(
        self,
        problem: Problem,
        group: slice,
        chunks: Sequence[Tensor],
        losses: Tensor,
        scale: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> None:
        hidden = self._inputs[0]

        def multiply(nodes: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor, Problem]:
            places = (nodes % len(hidden), nodes // len(hidden) + group.start)
            values = hidden[places].to(self._dtype)
            logits = self._layer.logits(values)
            return places, values, logits, problem.with_rows(logits, nodes)

        saved = problem.new_saved()
        problem.compute(CLEAR, saved=saved)
        for nodes in chunks:
            places, values, logits, chunk = multiply(nodes)
            chunk.compute(GATHER, saved=saved)
        problem.compute(LATTICE, loss=losses, saved=saved)
        if all(x is None for x in gradients):
            return
        to_hidden, to_weight, to_bias = gradients
        for nodes in reversed(chunks):
            if nodes is not chunks[-1]:  # The last chunk's logits are still there.
                places, values, logits, chunk = multiply(nodes)
            chunk.compute(SCATTER, saved=saved, gradient=logits, scale=scale)
            layer.add_to_layer(to_weight, to_bias, logits, values)
            if to_hidden is not None:
                to_hidden[places] = values.addmm_(logits, self._layer.weight, beta=0).to(to_hidden)

    def _groups(self, rows: int) -> Iterator[tuple[slice, tuple[Tensor, Tensor, Tensor]]]:
        """Runs of samples with at most `rows` frames, or else single samples, and their labels."""
        frames = self._frames.tolist()
        offsets = [0, *self._labels.cumsum(0).tolist()]
        start = 0
        while start < len(frames):
            stop, total = start + 1, frames[start]
            while stop < len(frames) and (total := total + frames[stop]) <= rows:
                stop += 1
            group = slice(start, stop)
            is_flat = self._targets.dim() == 1
            targets = self._targets[slice(offsets[start], offsets[stop]) if is_flat else group]
            yield group, (targets, self._frames[group], self._labels[group])
            start = stop

    def _problem(self, labels: tuple[Tensor, Tensor, Tensor], samples: int) -> Problem:
        hidden, weight, _ = self._inputs
        logits, nodes = self._layer.no_rows()
        shape = (samples, len(hidden), len(weight))
        problem = Problem(CTC, logits, labels, shape=shape, row_nodes=nodes, **self._options)
        if self._allows_blank_labels:
            problem.admit_blank_labels(warn_of_blank_label)
        return problem


def _unpadded_nodes(lengths: Tensor, frames: int, device: torch.device) -> Tensor:
    """Made on the device, from one number a sample, with no wait."""
    total, padding = int(lengths.sum()), frames - lengths
    skipped, counts = (on_device(x, device) for x in (padding.cumsum(0) - padding, lengths))
    return torch.arange(total, device=device) + skipped.repeat_interleave(counts, output_size=total)


def _on_host(labels: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths size the products, so the host needs them. This is the one wait for a GPU."""
    targets, input_lengths, target_lengths = (x.to("cpu", non_blocking=True) for x in labels)
    for device in {x.device for x in labels if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return targets, input_lengths, target_lengths


def _backward(wanted: Sequence[bool], upstream: Tensor, *rest: Any) -> Sequence[Tensor | None]:
    made, inputs = rest[:DIFFERENTIABLE], Inputs(*rest[DIFFERENTIABLE:])
    if all(is_early or not is_wanted for is_early, is_wanted in zip(inputs.early, wanted)):
        return [_scaled(x, upstream) if is_wanted else None for x, is_wanted in zip(made, wanted)]
    return _Batch(inputs).backward(upstream, wanted)


def _scaled(gradient: Tensor, upstream: Tensor) -> Tensor:
    """Padding, and samples with no alignment, keep their zeros even if `upstream` is infinite."""
    scaled = gradient * upstream
    return (
        scaled if upstream.is_cpu and upstream.isfinite() else scaled.masked_fill_(gradient == 0, 0)
    )


def _fake_forward(*given: Any) -> tuple[Tensor, ...]:
    inputs = Inputs(*given)
    hidden, early, reduction = inputs.hidden, inputs.early, inputs.reduction
    loss_shape = (hidden.shape[1],) if reduction == "none" else ()
    shapes = (loss_shape, *(x.shape if is_early else (0,) for x, is_early in zip(given, early)))
    return tuple(hidden.new_empty(shape, dtype=real_type(hidden)) for shape in shapes)


_forward = first_order(
    "linear_ctc_loss",
    differentiable=declarations(Inputs)[:DIFFERENTIABLE],
    others=declarations(Inputs)[DIFFERENTIABLE:],
    kept=("hidden_gradient", "weight_gradient", "bias_gradient"),
    forward=lambda *inputs: _Batch(Inputs(*inputs)).forward(),
    fake_forward=_fake_forward,
    backward=_backward,
)
