"""The bare lattice for NumPy arrays: arc scores in, loss and arc occupancy out."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from .. import _binding
from . import arrays
from .arrays import Array
from .labels import Labels, refuse_masked
from .options import Steps, flat_steps


def lattice_loss(
    scores: ArrayLike,
    steps: Steps,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """-log of the summed weight of all paths from node (0, 0) to (input length, target length).

    For each sample:

        loss = -log Σ_paths exp(Σ_arcs score)

    Args:
        scores: (N, T, U + 1, A): the log-weight of each arc that leaves node (t, u), used as given.
        steps: A pairs (frames, labels). Arc a leads from (t, u) to (t + frames, u + labels), where
            `labels` is 0 or 1. RNN-T's blank and label are `[(1, 0), (0, 1)]`.
        input_lengths: (N,). By default T.
        target_lengths: (N,). By default U.

    Returns:
        The (N,) losses, and each arc's occupancy: the share of the weight whose paths take it,
        which is minus the gradient. Both are float32, or float64 for float64 scores.

    Examples:
        >>> import numpy as np, alignloss
        >>> loss, occupancy = alignloss.lattice_loss(np.zeros((1, 3, 2, 2)), [(1, 0), (0, 1)])
        >>> np.exp(-loss).round()  # With weights of 1, it counts the paths.
        array([3.])
    """
    return _solve(scores, steps, input_lengths, target_lengths, best_path=False)


def lattice_align(
    scores: ArrayLike,
    steps: Steps,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The heaviest of the paths that `lattice_loss` sums, from the same arguments.

    Where equally good paths lead into a node, the arc with no label wins, then the longest, and
    then the first in `steps`.

    Returns:
        The (N,) log-weights of the best paths, and an array like `scores` that is 1 on their arcs
        and 0 elsewhere. A sample with no path gets `-inf` and only zeros.

    Examples:
        >>> import numpy as np, alignloss
        >>> scores = np.zeros((1, 3, 2, 2))  # (N, T, U + 1, A)
        >>> scores[0, 1, 0, 1] = 2
        >>> log_weight, taken = alignloss.lattice_align(scores, [(1, 0), (0, 1)])
        >>> log_weight, np.argwhere(taken[0]).tolist()
        (array([2.]), [[0, 0, 0], [1, 0, 1], [1, 1, 0], [2, 1, 0]])
    """
    loss, taken = _solve(scores, steps, input_lengths, target_lengths, best_path=True)
    return 0 - loss, np.abs(taken, out=taken)  # Its zeros may have a sign.


def _solve(
    scores: ArrayLike,
    steps: Steps,
    input_lengths: ArrayLike | None,
    target_lengths: ArrayLike | None,
    best_path: bool,
) -> tuple[Array, Array]:
    refuse_masked("scores", scores)
    arcs = np.asarray(scores)
    flat = flat_steps(steps, arcs.shape[3]) if arcs.ndim == 4 else None  # Before any copy.
    arcs = arrays.as_scores(arcs, "NTUA")
    arcs = arcs.astype(arrays.real_type(arcs), copy=False)
    labels = Labels.of_lengths(arcs.shape, input_lengths, target_lengths)
    problem = arrays.describe(_binding.ARCS, arcs, labels, 0, arc_steps=flat, best_path=best_path)

    stages = _binding.GATHER | _binding.LATTICE | _binding.SCATTER
    workspace = arrays.new_workspace(problem.workspace_size(stages))
    loss, occupancy = np.empty(len(arcs), arcs.dtype), np.empty(arcs.shape, arcs.dtype)
    scale = np.full_like(loss, -1)
    problem.compute(
        stages,
        workspace=workspace.ctypes.data,
        workspace_bytes=len(workspace),
        loss=loss.ctypes.data,
        gradient=occupancy.ctypes.data,
        gradient_strides=arrays.element_strides(occupancy),
        scale=scale.ctypes.data,
    )
    return loss, occupancy
