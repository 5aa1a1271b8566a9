"""`torchaudio.functional.forced_align` and `merge_tokens`."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numpy.align import align
from .._numpy.arrays import as_scores
from .._numpy.labels import Labels
from .._numpy.options import wildcard_options
from ._autograd.torchscript import traceable
from ._core import arguments
from ._core.arguments import Lengths
from ._core.errors import ArgumentError, translated
from ._core.integers import as_array


@traceable
def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
    *,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
) -> tuple[Tensor, Tensor]:
    """Replaces `torchaudio.functional.forced_align`, for any batch size. See `alignloss.ctc_align`.

    Returns each frame's class and its log-probability, both (N, T). Padded frames get -1 and 0; a
    sample with no alignment gets -1 and `-inf`, and a warning. CUDA tensors are aligned on the CPU.
    """
    options = wildcard_options(wildcard, wildcard_log_prob, ArgumentError)
    labels = (targets, input_lengths, target_lengths)
    path, scores, unaligned = best_paths(log_probs, labels, blank, **options)
    if unaligned:
        warnings.warn(
            f"forced_align: no alignment exists for samples {unaligned}, whose classes are all -1. "
            "alignloss.ctc_diagnose says why",
            RuntimeWarning,
            stacklevel=3,
        )
    return path, scores


def best_paths(
    log_probs: Tensor,
    labels: tuple[Tensor, Lengths | None, Lengths | None],
    blank: int,
    **options: Any,
) -> tuple[Tensor, Tensor, list[int]]:
    """Also lists the samples that have no alignment."""
    targets = labels[0]
    arguments.check_scores("log_probs", log_probs, (3,), "(N, T, C)")
    arguments.check_labels(labels, log_probs.shape, on_gpu=False)
    frames, counts = (None if x is None else as_array(arguments.as_lengths(x)) for x in labels[1:])
    with translated():
        batch = as_scores(as_array(log_probs), "NTC")
        integers = Labels(batch.shape, as_array(targets), frames, counts)
        options.update(from_logits=False, threads=torch.get_num_threads())
        alignment = align(batch, integers, blank, **options)
    path_type = torch.int32 if targets.dtype == torch.int32 else torch.int64
    return (
        torch.from_numpy(alignment.path).to(log_probs.device, path_type),
        torch.from_numpy(alignment.frame_log_probs).to(log_probs.device, log_probs.dtype),
        np.flatnonzero(alignment.log_prob == -np.inf).tolist(),
    )


@dataclasses.dataclass
class TokenSpan:
    """A token on frames `start` to `end - 1`, and the mean of their scores."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def merge_tokens(tokens: Tensor, scores: Tensor, blank: int = 0) -> list[TokenSpan]:
    """Replaces `torchaudio.functional.merge_tokens`: a span for each run of one token.

    Takes one sample of `forced_align`'s results. The blank and -1, for padding, get no span.
    """
    if tokens.dim() != 1 or tokens.shape != scores.shape:
        raise ArgumentError(
            f"tokens and scores have shapes {tuple(tokens.shape)} and {tuple(scores.shape)}, "
            "but must both be (T,)"
        )
    if blank < 0:
        raise ArgumentError(
            f"blank is {blank}, but must be its class counted from 0, as merge_tokens cannot know "
            "how many classes there are"
        )
    runs, lengths = tokens.cpu().unique_consecutive(return_counts=True)
    values = as_array(scores).astype(np.float64)
    return [
        TokenSpan(token, end - length, end, float(values[end - length : end].mean()))
        for token, length, end in zip(runs.tolist(), lengths.tolist(), lengths.cumsum(0).tolist())
        if token not in (blank, -1)
    ]
