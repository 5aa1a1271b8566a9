"""Where a known target lies in a model's output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _binding
from .._align import Alignment, TransducerAlignment
from . import arrays, losses
from .arrays import Array
from .labels import Labels
from .options import transducer_kind, wildcard_options


def ctc_align(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
) -> Alignment:
    """The most probable alignment of each target. The arguments are those of `ctc_loss`.

    Of several equally good paths it gives the one that is furthest along the target in every frame,
    so labels start and end as early as they can.

    `scores` is (T, N, C), or (N, T, C) with `layout="NTC"`. The search is Viterbi's: the recursion
    of the loss, with the maximum in place of the sum.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = 9.0 * np.eye(3)[[0, 1, 1, 0, 2], None]
        >>> alignment = alignloss.ctc_align(logits, [[1, 2]])
        >>> [(span.label, span.start, span.end) for span in alignment.spans(0)]
        [(1, 1, 3), (2, 4, 5)]
    """
    batch = arrays.batch_major(arrays.as_ctc_scores(scores, layout, targets), layout)
    labels = Labels(batch.shape, targets, input_lengths, target_lengths)
    options = wildcard_options(wildcard, wildcard_log_prob)
    problem = arrays.describe(
        _binding.CTC, batch, labels, blank, from_logits=from_logits, **options
    )
    path, frame_log_probs, log_prob = frame_paths(problem, batch)
    return Alignment(path, log_prob, frame_log_probs, blank % batch.shape[2])


def frame_paths(problem: _binding.Problem, batch: Array) -> tuple[Array, Array, Array]:
    """Each frame's class and its score, and each sample's sum of those."""
    workspace = arrays.new_workspace(problem.align_workspace_size())
    path = np.empty(batch.shape[:2], np.int64)
    scores = np.empty(batch.shape[:2], arrays.real_type(batch))
    totals = np.empty(len(batch), scores.dtype)
    problem.align(path, scores, totals, workspace, workspace_bytes=len(workspace))
    return path, scores, totals


def rnnt_align(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    durations: Sequence[int] | None = None,
    from_logits: bool = True,
) -> TransducerAlignment:
    """The frames of each label on a transducer's most probable path.

    The arguments are those of `rnnt_loss`, or with `durations` those of `tdt_loss`. Ties are
    settled as in `lattice_align`, so labels come as early as they can.

    `scores` is (N, T, U + 1, C), or for TDT (N, T, U + 1, C + D).

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((1, 4, 2, 2))
        >>> logits[0, 2, 0, 1] = 5  # The label is likely in frame 2.
        >>> alignment = alignloss.rnnt_align(logits, [[1]])
        >>> alignment.start, alignment.end
        (array([[2]]), array([[3]]))
    """
    batch = arrays.as_scores(scores, "NTUC", targets)
    labels = Labels(batch.shape, targets, input_lengths, target_lengths)
    kind, options = transducer_kind(durations)
    problem = arrays.describe(
        kind, batch, labels, blank, from_logits=from_logits, best_path=True, **options
    )
    frames = np.empty((2, len(batch), batch.shape[2] - 1), np.int64)
    log_probs = np.empty(frames.shape[1:], arrays.real_type(batch))
    loss = np.empty(len(batch), log_probs.dtype)
    stages = _binding.GATHER | _binding.LATTICE
    problem.compute(stages, loss=loss, label_frames=frames, label_log_probs=log_probs)
    return TransducerAlignment(frames[0], frames[1], log_probs, 0 - loss)


def ctc_posteriors(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
) -> Array:
    """The probability that the target's alignment takes each class in each frame.

    The arguments are those of `ctc_loss`, and the result is shaped and typed like `scores`. A used
    frame sums to 1, less the probability that a wildcard takes it. Padded frames, and samples with
    no alignment, are 0.

    Examples:
        >>> import numpy as np, alignloss
        >>> posteriors = alignloss.ctc_posteriors(np.zeros((3, 1, 2)), [[1]])  # (T, N, C)
        >>> (6 * posteriors[:, 0, 1]).round()  # How many of the six alignments take it.
        array([3., 4., 3.])
    """
    array = arrays.as_ctc_scores(scores, layout, targets)
    batch = arrays.batch_major(array, layout)
    labels = Labels(batch.shape, targets, input_lengths, target_lengths)
    options = wildcard_options(wildcard, wildcard_log_prob)
    arrays.describe(_binding.CTC, batch, labels, blank, **options).validate()
    lengths = [None] * len(batch) if labels.input_lengths is None else labels.input_lengths
    used = [sample[:length] for sample, length in zip(batch, lengths)]

    # Occupancy is minus the gradient of scores used as given. Only a wildcard sees them normalised.
    if from_logits and wildcard is not None:
        posteriors = np.zeros(array.shape, array.dtype)
        for logits, target, out in zip(used, labels.rows(), arrays.batch_major(posteriors, layout)):
            _write_posteriors(logits, target, blank % batch.shape[2], out, **options)
    else:
        integers = (labels.targets, labels.input_lengths, labels.target_lengths)
        options |= {"blank": blank, "layout": layout, "from_logits": False}
        _, posteriors = losses.ctc_loss_and_grad(array, *integers, **options)
        np.abs(posteriors, out=posteriors)
    if from_logits:  # Then a fault in a class that the target does not use counts too.
        for logits, out in zip(used, arrays.batch_major(posteriors, layout)):
            if not (logits < np.inf).all():
                out[: len(logits)] = np.nan
    return posteriors


@np.errstate(invalid="ignore", over="ignore")
def _write_posteriors(
    logits: Array, target: Array, blank: int, out: Array, wildcard: int, wildcard_log_prob: float
) -> None:
    """For one sample, of whose classes only the target's need log-probabilities, in float64."""
    classes = np.union1d(target[target != wildcard], [blank])
    wide = logits.astype(arrays.real_type(logits), copy=False)
    peak = wide.max(axis=1, keepdims=True, initial=np.finfo(wide.dtype).min)
    gaps = wide - peak
    total = np.exp(gaps, out=gaps).sum(axis=1, keepdims=True, dtype=np.float64)
    # The total is below 1 only in a row that is masked throughout, which stays -inf.
    log_probs = wide[:, classes].astype(np.float64) - peak - np.log(np.maximum(total, 1))
    _, gradient = losses.ctc_loss_and_grad(
        log_probs[:, None],
        np.searchsorted(classes, target)[None],  # The wildcard comes after every class.
        blank=int(np.searchsorted(classes, blank)),
        from_logits=False,
        wildcard=len(classes),
        wildcard_log_prob=wildcard_log_prob,
    )
    out[: len(logits), classes] = np.abs(gradient[:, 0])
