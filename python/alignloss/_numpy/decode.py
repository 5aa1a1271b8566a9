"""Reading a CTC model's output."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _binding
from . import arrays
from .labels import Labels


def ctc_greedy_decode(
    scores: ArrayLike,
    input_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
) -> list[NDArray[np.int64]]:
    """Each sample's best class per frame, with repeats merged and blanks dropped.

    Ties go to the lowest class. NaN in a used frame is a `ValueError`.

    `scores` is (T, N, C), or (N, T, C) with `layout="NTC"`, and `input_lengths` is (N,). The result
    is a list of N arrays of labels.

    Examples:
        >>> import numpy as np, alignloss
        >>> scores = np.eye(3)[[1, 1, 0, 1, 2], None]
        >>> alignloss.ctc_greedy_decode(scores)[0].tolist()
        [1, 1, 2]
    """
    batch = arrays.batch_major(arrays.as_ctc_scores(scores, layout), layout)
    samples, frames, classes = batch.shape
    labels = Labels(batch.shape, np.empty((samples, 0), np.int64), input_lengths, None)
    arrays.describe(_binding.CTC, batch, labels, blank).validate()

    readings = []
    for n, sample in enumerate(batch):
        used = sample[: frames if labels.input_lengths is None else labels.input_lengths[n]]
        best = used.argmax(axis=1).astype(np.int64)
        is_nan = np.isnan(used[np.arange(len(used)), best])  # argmax prefers NaN to any number.
        if is_nan.any():
            raise ValueError(f"scores: sample {n} has NaN in frame {is_nan.argmax()}")
        readings.append(best[(np.diff(best, prepend=-1) != 0) & (best != blank % classes)])
    return readings
