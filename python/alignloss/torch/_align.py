"""Where a target lies: `torchaudio.functional`'s aligner for CTC, and one for transducers."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._align import TransducerAlignment
from .._binding import CTC
from .._numpy.labels import check_target_shape
from .._numpy.options import transducer_kind, wildcard_options
from ._autograd.internals import never_compiled
from ._autograd.torchscript import traceable
from ._core import arguments
from ._core.arguments import Lengths
from ._core.devices import is_on_usable_gpu
from ._core.errors import ArgumentError, translated
from ._core.integers import as_array
from ._core.problem import Problem
from ._core.unevaluated import Unevaluated

# A GPU keeps every decision of the search. Past this, the CPU's checkpoints take over.
_MOST_GPU_BYTES = 1 << 30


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
    sample with no alignment gets -1 and `-inf`, and a warning.

    `log_probs` is (N, T, C), and `targets` is (N, L). CUDA tensors stay on their GPU, unless the
    search would take more than 1 GiB there. The host waits once, to learn whether to warn.

    Examples:
        >>> import torch, alignloss.torch
        >>> log_probs = (9.0 * torch.eye(3)[None, [0, 1, 1, 0, 2]]).log_softmax(-1)  # (N, T, C)
        >>> path, scores = alignloss.torch.forced_align(log_probs, torch.tensor([[1, 2]]))
        >>> path
        tensor([[0, 1, 1, 0, 2]])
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


@never_compiled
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
    samples, frames, _ = log_probs.shape
    with translated():
        check_target_shape(tuple(targets.shape), samples, has_lengths=labels[2] is not None)
    lengths = [
        [most] * samples if given is None else arguments.as_plain_lengths(given)
        for given, most in zip(labels[1:], (frames, targets.shape[-1]))
    ]
    options.update(blank=blank, from_logits=False)
    by_frame = _plain(log_probs, "forced_align").transpose(0, 1)

    def on_host(scores: Tensor) -> Problem:
        frame_counts, counts = (x if isinstance(x, list) else x.cpu() for x in lengths)
        return Problem(CTC, scores, (targets.cpu(), frame_counts, counts), **options)

    is_on_gpu = is_on_usable_gpu(by_frame) and samples * frames <= _MOST_GPU_BYTES // 16
    if is_on_gpu:
        problem = Problem(CTC, by_frame, (targets, lengths[0], lengths[1]), **options)
    if not is_on_gpu or problem.align_workspace_size() > _MOST_GPU_BYTES:
        problem = on_host(by_frame.cpu())
    path, scores, totals = problem.frame_paths(frames)
    totals = totals.cpu()
    if is_on_gpu and totals.isnan().any():  # It may be a bad label's, which has an error.
        on_host(by_frame).validate()
    return (
        path.to(log_probs.device, torch.int32 if targets.dtype == torch.int32 else torch.int64),
        scores.to(log_probs.device, log_probs.dtype),
        totals.isneginf().nonzero().flatten().tolist(),
    )


@never_compiled
def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = -1,
    durations: Sequence[int] | None = None,
) -> TransducerAlignment:
    """The frames of each label on a transducer's most probable path. See `alignloss.rnnt_align`.

    The arguments are those of `rnnt_loss`, or with `durations` those of `tdt_loss`. The logits of a
    joiner that has been through `fuse` are never computed whole.

    Examples:
        >>> import torch, alignloss.torch
        >>> logits = torch.zeros(1, 4, 2, 2)  # (N, T, U + 1, C)
        >>> logits[0, 2, 0, 0] = 5  # The label is likely in frame 2.
        >>> alignloss.torch.rnnt_align(logits, torch.tensor([[0]]), [4], [1]).start
        tensor([[2]])
    """
    arguments.check_scores("logits", logits, (4,), "(N, T, U + 1, C)")
    given = (targets, logit_lengths, target_lengths)
    arguments.check_labels(given, logits.shape, logits.is_cuda)
    kind, options = transducer_kind(durations, ArgumentError)
    options["blank"] = blank
    if isinstance(logits, Unevaluated) and (alignment := logits.fused_alignment(given, options)):
        return alignment
    frames, counts = map(arguments.as_plain_lengths, given[1:])
    scores = _plain(logits, "rnnt_align")
    problem = Problem(kind, scores, (targets, frames, counts), best_path=True, **options)
    return problem.label_spans(logits.shape[2])


def _plain(scores: Tensor, needed_by: str) -> Tensor:
    """One whose memory holds its values."""
    real = scores.values_for(needed_by) if isinstance(scores, Unevaluated) else scores
    return real.detach().resolve_neg()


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

    It takes one sample of `forced_align`'s results, both (T,). The blank gets no span, and nor does
    -1, which marks padding.

    Examples:
        >>> import torch, alignloss.torch
        >>> log_probs = (9.0 * torch.eye(3)[None, [0, 1, 1, 0, 2]]).log_softmax(-1)  # (N, T, C)
        >>> path, scores = alignloss.torch.forced_align(log_probs, torch.tensor([[1, 2]]))
        >>> [(x.token, x.start, x.end) for x in alignloss.torch.merge_tokens(path[0], scores[0])]
        [(1, 1, 3), (2, 4, 5)]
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
