"""The RNN-T loss of a joiner's output, which is made and dropped a chunk of time at a time.

Each chunk is a checkpointed joiner and gather. The chunks meet in one lattice, and on the way back
each is recomputed and scattered. It is all one autograd graph, so the joiner's parameters need not
be known, and each gets its gradient once, as DistributedDataParallel requires.
"""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...._binding import GATHER, LATTICE, RNNT, SCATTER
from ...._system import trim_heap
from ..._autograd.operators import NO_SECOND_DERIVATIVE
from ..._autograd.reduction import reduce
from ..._core import arguments
from ..._core.arguments import Lengths
from ..._core.errors import ArgumentError
from ..._core.problem import Problem, new_gradient
from ..layer import CHUNK_BYTES
from ..transducer.sides import check_sides, unpadded_rows
from . import checks


def joint_rnnt_loss(
    joiner: Callable[[Tensor, Tensor], Tensor],
    encoder_out: Tensor,
    predictor_out: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = -1,
    reduction: str = "mean",
    splits: Sequence[int] | None = None,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """`rnnt_loss` of `joiner(encoder_out[:, :, None], predictor_out[:, None])`, never held whole.

    It runs eagerly. In a compiled model it is a break in the graph.

    The targets, the lengths, the other options and the result are those of `rnnt_loss`.

    Args:
        joiner: Takes (N, t, 1, D) and (N, 1, U + 1, D), and returns (N, t, U + 1, C). It runs
            twice on each chunk, with the same random numbers and autocast state, and must give
            the same logits both times.
        encoder_out: (N, T, D).
        predictor_out: (N, U + 1, D).
        splits: The frames in each chunk, which sum to T. By default a chunk's logits take 32 MiB
            on the CPU, and 512 MiB on a GPU.

    Examples:
        >>> import torch, alignloss.torch
        >>> encoded, predicted = torch.randn(1, 2, 2), torch.zeros(1, 2, 2)
        >>> labels = (torch.tensor([[0]]), [2], [1])
        >>> alignloss.torch.joint_rnnt_loss(torch.mul, encoded, predicted, *labels)
        tensor(1.3863)
    """
    arguments.check_reduction(reduction)
    check_sides(encoder_out, predictor_out)
    frames = encoder_out.shape[1]
    given = (targets, logit_lengths, target_lengths)
    shape = (*encoder_out.shape[:2], predictor_out.shape[1], 1)
    arguments.check_labels(given, shape, encoder_out.is_cuda)
    if splits is not None and (
        len(splits) > frames or sum(splits) != frames or min(splits, default=1) < 1
    ):
        raise ArgumentError(
            f"splits is {reprlib.repr(splits)}, but must be positive and sum to the {frames} frames"
        )
    # Copies on a GPU too, as autograd does not guard them.
    labels = (targets.clone(), *(arguments.as_lengths(x).clone() for x in given[1:]))
    options = {"blank": blank, "fastemit_lambda": fastemit_lambda, "delay_penalty": delay_penalty}
    lattice = _Lattice(frames, labels, options)
    is_frame, is_position = unpadded_rows(encoder_out, predictor_out, *labels[1:])
    encoder_out = _replace_padding(encoder_out, is_frame[:, :, None])
    predictor_out = _replace_padding(predictor_out, is_position[:, :, None])

    def gather(start: int, encoder_chunk: Tensor, predictor: Tensor) -> Tensor:
        # The graph's small nodes pin glibc's heap between the chunks' freed activations, which
        # would stay resident until they added up to the joiner's whole hidden layer.
        if trim_heap and encoder_chunk.is_cpu:
            trim_heap(0)
        with checks.fit_for_chunks() if start == 0 else contextlib.nullcontext():
            logits = joiner(encoder_chunk[:, :, None], predictor[:, None])
        lattice.check(logits, (*encoder_chunk.shape[:2], predictor.shape[1]))
        tie: Tensor = _Gather.apply(logits.resolve_neg(), lattice, start)
        return tie

    ties: list[Tensor] = []

    def run_chunks(start: int, encoder_part: Tensor, sizes: int | list[int]) -> None:
        for chunk in encoder_part.split(sizes, dim=1):
            ties.append(checkpoint(gather, start, chunk, predictor_out, use_reentrant=False))
            start += chunk.shape[1]

    # With autocast's cache, a weight's gradient would be summed over the chunks in half precision.
    device = encoder_out.device.type
    with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
        if splits or frames <= 1:
            run_chunks(0, encoder_out, list(splits or [frames]))
        else:  # One frame shows how wide the logits are.
            run_chunks(0, encoder_out[:, :1], 1)
            frame_bytes = max(lattice.frame_bytes, predictor_out.nbytes, 1)
            run_chunks(1, encoder_out[:, 1:], max(CHUNK_BYTES[device][1] // frame_bytes, 1))
    return reduce(_Solve.apply(lattice, *ties), reduction)


def _replace_padding(side: Tensor, is_used: Tensor) -> Tensor:
    """Padding gets a zero gradient, but in the joiner's backward pass 0 * NaN would be NaN.

    It becomes the sample's first row, as a joiner that normalises its input could not take zeros.
    """
    return side.where(is_used, side[:, :1].detach().where(is_used[:, :1], 1))


class _Lattice:
    """The state that the chunks of one call share."""

    def __init__(self, frames: int, labels: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._frames, self._labels, self._options = frames, labels, options
        self._for_gradient = torch.is_grad_enabled()
        self._no_frames: Tensor | None = None  # The logits' type and shape, without their memory.
        self._saved: Tensor | None = None
        self._is_solved = False
        self._peaks: dict[int, Tensor] = {}  # Of each chunk's first run, by its first frame.
        self.frame_bytes = 0

    def check(self, logits: Tensor, rows: tuple[int, ...]) -> None:
        form = f"({', '.join(map(str, rows))}, C)"
        arguments.check_scores("the joiner's output", logits, (4,), form)
        if self._no_frames is None:
            shape = (rows[0], self._frames, *logits.shape[2:])
            arguments.check_labels(self._labels, shape, logits.is_cuda)
            self._no_frames = logits.new_empty((rows[0], 0, *logits.shape[2:]))
            self.frame_bytes = logits[:, :1].nbytes
        classes, dtype = self._no_frames.shape[3], self._no_frames.dtype
        if logits.shape != (*rows, classes) or logits.dtype != dtype:
            raise ArgumentError(
                f"the joiner's output is {logits.dtype} {tuple(logits.shape)}, "
                f"but must be {dtype} {(*rows, classes)}"
            )

    def gather(self, logits: Tensor, start: int) -> Tensor:
        problem = self._problem(logits, start)
        if self._saved is None:
            self._saved = problem.new_saved()
        if not self._is_solved:  # Recomputing a chunk must not overwrite the occupancies.
            problem.compute(GATHER, saved=self._saved)
            if self._for_gradient:
                self._peaks[start] = checks.peaks(logits)
        return problem.new_loss().zero_()

    def solve(self) -> Tensor:
        assert self._no_frames is not None
        problem = self._problem(self._no_frames, 0)
        loss = problem.new_loss()
        problem.compute(LATTICE, loss=loss, saved=self._saved)
        self._is_solved = True
        return loss

    def scatter(self, logits: Tensor, start: int, upstream: Tensor) -> Tensor:
        checks.require_repeat(logits, self._peaks[start])
        gradient = new_gradient(logits)
        self._problem(logits, start).compute(
            SCATTER, saved=self._saved, gradient=gradient, scale=upstream.resolve_neg()
        )
        return gradient

    def _problem(self, logits: Tensor, start: int) -> Problem:
        shape = (len(logits), self._frames, *logits.shape[2:])
        return Problem(RNNT, logits, self._labels, shape=shape, chunk_start=start, **self._options)


class _Gather(torch.autograd.Function):
    """Returns (N,) zeros that tie the chunk to the loss, and bring back its upstream gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, lattice: _Lattice, start: int) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.lattice, ctx.start = lattice, start
        return lattice.gather(logits, start)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{NO_SECOND_DERIVATIVE}, so create_graph must be False")
        return ctx.lattice.scatter(*ctx.saved_tensors, ctx.start, upstream), None, None


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lattice: _Lattice, *ties: Tensor) -> Tensor:
        ctx.chunks = len(ties)
        return lattice.solve()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[upstream] * ctx.chunks
