"""Calls to the core on tensors, with PyTorch's stream, thread count and GPU allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _binding
from ..._align import TransducerAlignment
from . import integers
from .errors import ArgumentError
from .integers import Labels

DTYPES = {getattr(torch, name): code for name, code in _binding.DTYPES.items()}


def real_type(scores: Tensor) -> torch.dtype:
    return torch.float64 if scores.dtype is torch.float64 else torch.float32


def new_gradient(scores: Tensor) -> Tensor:
    """Laid out like `scores` if that keeps its rows contiguous, so that autograd need not copy."""
    gradient = torch.empty_like(scores)
    return gradient if gradient.stride()[-1] == 1 else scores.new_empty(scores.shape)


class Problem:
    """One loss on (T, N, C) or (N, T, U + 1, C) scores. Keeps alive what the core points at."""

    __slots__ = ("_core", "_integers", "_real", "_rows", "device", "samples")

    def __init__(
        self,
        kind: int,
        scores: Tensor,
        labels: Labels,
        *,
        shape: Sequence[int] | None = None,
        row_nodes: Tensor | None = None,
        **options: Any,
    ) -> None:
        """Where the scores are only a part of the lattice, `shape` is the whole, batch-major.

        They are then (rows, C) with `row_nodes`, or else the frames from `chunk_start` on. With
        `input_indices`, `shape` has a sample for each target.
        """
        if shape is None:
            shape = batch_major(scores.shape)
        elif row_nodes is None and len(shape) == 4:
            options["chunk_frames"] = scores.shape[1]
        self.device, self.samples, self._real = scores.device, shape[0], real_type(scores)
        input_name = b"logit_lengths" if kind in (_binding.RNNT, _binding.TDT) else b"input_lengths"
        fields, self._integers = integers.describe(labels, shape, input_name, scores)
        if scores.is_cuda:
            fields.update(cuda=True, stream=integers.stream(scores))
        self._rows, address, strides, nodes, rows = _locate(scores, row_nodes)
        self._core = _binding.Problem(
            kind=kind,
            dtype=DTYPES[scores.dtype],
            shape=shape,
            scores=address,
            strides=strides,
            row_nodes=nodes,
            rows=rows,
            threads=torch.get_num_threads(),
            error=ArgumentError,
            **fields,
            **options,
        )

    def with_rows(self, scores: Tensor, row_nodes: Tensor | None = None) -> Problem:
        """The same labels and options, for other scores of the same type."""
        other = Problem.__new__(Problem)
        other.device, other.samples, other._real = self.device, self.samples, self._real
        other._integers = self._integers
        other._rows, address, strides, nodes, rows = _locate(scores, row_nodes)
        other._core = self._core.with_scores(address, strides, nodes, rows)
        return other

    def forget_scores(self) -> None:
        """Lets them be freed or offloaded. Only `with_rows` is then of use."""
        del self._rows

    def validate(self) -> None:
        self._core.validate()

    def admit_blank_labels(self, warn: Callable[[str], None]) -> None:
        self._core.admit_blank_labels(warn)

    def choose_backend(self) -> tuple[str, str]:
        with torch.cuda.device_of(self._rows[0]):
            return self._core.choose_backend()

    def target_lengths_on_device(self, given: Tensor | list[int]) -> Tensor:
        """Uploads them only if the core has not already been given them there."""
        if isinstance(self._integers, list):
            return self._integers[2]  # type: ignore[no-any-return]
        return integers.move(integers.as_tensor(given), self.device)

    def labels_on_device(self, given: Labels) -> list[Tensor]:
        """The same for all three."""
        if isinstance(self._integers, list):
            return self._integers
        return [integers.move(integers.as_tensor(x), self.device) for x in given]

    def new_loss(self) -> Tensor:
        return torch.empty(self.samples, dtype=self._real, device=self.device)

    def saved_size(self) -> int:
        return self._core.saved_size()

    def new_saved(self) -> Tensor:
        return torch.empty(self.saved_size(), dtype=torch.uint8, device=self.device)

    def compute(
        self,
        stages: int,
        *,
        loss: Tensor | None = None,
        saved: Tensor | None = None,
        gradient: Tensor | None = None,
        scale: Tensor | None = None,
        **outputs: Tensor,
    ) -> None:
        scores = self._rows[0]
        buffers: dict[str, Any] = {name: x.data_ptr() for name, x in outputs.items()}
        if loss is not None:
            buffers["loss"] = loss.data_ptr()
        if saved is not None:
            saved = saved.contiguous()
            buffers["saved"], buffers["saved_bytes"] = saved.data_ptr(), saved.numel()
        if gradient is not None:
            buffers["gradient"] = gradient.data_ptr()
            buffers["gradient_strides"] = batch_major(gradient.stride())
        if scale is not None:
            scale = (scale if scale.dtype is self._real else scale.to(self._real)).contiguous()
            buffers["scale"] = scale.data_ptr()
        if not scores.is_cuda:
            return self._core.compute(stages, **buffers)
        with torch.cuda.device_of(scores):
            self._core.set_stream(integers.stream(scores))
            size = self._core.workspace_size(stages, buffers.get("saved", 0))
            workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._core.compute(
                stages, workspace=workspace.data_ptr(), workspace_bytes=size, **buffers
            )

    def align_workspace_size(self) -> int:
        return self._core.align_workspace_size()

    def frame_paths(self, frames: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each frame's class and its score on the best path, and each sample's sum of those."""
        totals = self.new_loss()
        scores = totals.new_empty((self.samples, frames))
        outputs = (torch.empty_like(scores, dtype=torch.int64), scores, totals)
        size = self.align_workspace_size()
        workspace = totals.new_empty(size, dtype=torch.uint8)
        with torch.cuda.device_of(totals):
            self._core.align(*(x.data_ptr() for x in (*outputs, workspace)), workspace_bytes=size)
        return outputs

    def label_spans(
        self, positions: int, saved: Tensor | None = None, **outputs: Tensor
    ) -> TransducerAlignment:
        """For a transducer with `best_path`. With `saved`, the gather has already run."""
        loss = self.new_loss()
        log_probs = loss.new_empty((self.samples, positions - 1))
        frames = loss.new_empty((2, *log_probs.shape), dtype=torch.int64)
        stages = _binding.LATTICE | (_binding.GATHER if saved is None else 0)
        self.compute(
            stages,
            loss=loss,
            saved=saved,
            label_frames=frames,
            label_log_probs=log_probs,
            **outputs,
        )
        return TransducerAlignment(frames[0], frames[1], log_probs, 0 - loss)


def _locate(
    scores: Tensor, row_nodes: Tensor | None
) -> tuple[tuple[Tensor, ...], int, Sequence[int], int | None, int]:
    """What to keep alive, the scores' address and strides, and the map's address and length."""
    strides = scores.stride()
    if strides[-1] != 1:
        scores = scores.contiguous()
        strides = scores.stride()
    if row_nodes is None:
        return (scores,), scores.data_ptr(), batch_major(strides), None, 0
    row_nodes = row_nodes.contiguous()
    return (scores, row_nodes), scores.data_ptr(), strides, row_nodes.data_ptr(), len(scores)


def batch_major(sizes: Sequence[int]) -> Sequence[int]:
    return (sizes[1], sizes[0], sizes[2]) if len(sizes) == 3 else sizes
