"""The losses for NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _binding
from . import arrays
from .arrays import Array
from .labels import InputIndices, Labels
from .options import as_durations, wildcard_options


def ctc_loss(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    zero_infinity: bool = False,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
    input_indices: ArrayLike | None = None,
) -> Array:
    """The CTC loss of each sample: -log of the summed probability of its target's alignments.

    See Graves et al. (2006), "Connectionist Temporal Classification".

    A path takes one class in each frame, and is an alignment if merging its repeats and dropping
    its blanks leaves the target:

        loss = -log Σ_alignments Π_t p(path[t] | frame t)

    Args:
        scores: (T, N, C), or (N, T, C) with `layout="NTC"`, in any floating type up to float64.
        targets: Padded (N, L), flat with `target_lengths`, or a list of N sequences.
        input_lengths: (N,) frames used by each sample. By default all.
        target_lengths: (N,) labels used by each sample. By default all.
        blank: The blank's class. Negative counts from the end.
        from_logits: Apply log-softmax. Otherwise the scores are used as given.
        zero_infinity: A sample with no alignment costs 0, not `inf`.
        wildcard: An integer of C or more that targets may hold, for a stretch with no transcript.
            It is a label whose log-probability is `wildcard_log_prob` in every frame.
        input_indices: (M,) names each target's sample, so that many targets can share one. There
            are then M targets, target lengths and losses, and still N input lengths.

    Returns:
        (N,) in float32, or in float64 for float64 scores.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((3, 1, 2))  # (T, N, C)
        >>> alignloss.ctc_loss(logits, [[1]]).round(4)  # Six of the eight paths read "1".
        array([0.2877])
    """
    call = _Call(
        _binding.CTC,
        arrays.as_ctc_scores(scores, layout, targets),
        layout,
        (targets, input_lengths, target_lengths),
        blank=blank,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        input_indices=input_indices,
        **wildcard_options(wildcard, wildcard_log_prob),
    )
    return call.loss()


def ctc_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    layout: str = "TNC",
    from_logits: bool = True,
    zero_infinity: bool = False,
    out: Array | None = None,
    wildcard: int | None = None,
    wildcard_log_prob: float = -0.7,
    input_indices: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`ctc_loss`, and the gradient of its sum.

    From logits, a frame's gradient is its softmax minus each class's occupancy. With
    `input_indices`, a sample's gradient is the sum over its targets. The other arguments are those
    of `ctc_loss`.

    Args:
        out: Receives the gradient. If it is `scores` itself, the gradient takes no new memory.

    Returns:
        The (N,) losses, and a gradient that is shaped and typed like `scores`.

    Examples:
        >>> import numpy as np, alignloss
        >>> loss, gradient = alignloss.ctc_loss_and_grad(np.zeros((1, 1, 2)), [[1]])
        >>> gradient
        array([[[ 0.5, -0.5]]])
    """
    call = _Call(
        _binding.CTC,
        arrays.as_ctc_scores(scores, layout, targets),
        layout,
        (targets, input_lengths, target_lengths),
        blank=blank,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        input_indices=input_indices,
        **wildcard_options(wildcard, wildcard_log_prob),
    )
    return call.loss_and_gradient(out)


def rnnt_loss(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Array:
    """The transducer loss of each sample, from scores (N, T, U + 1, C).

    See Graves (2012), "Sequence Transduction with Recurrent Neural Networks". The other arguments
    and the result are those of `ctc_loss`.

    A blank moves on by one frame, and a label by one position:

        alpha(t, u) = alpha(t - 1, u) p(blank | t - 1, u) + alpha(t, u - 1) p(label u | t, u - 1)
        loss = -log alpha(T, U)

    Args:
        fastemit_lambda: FastEmit (Yu et al. 2021). Weighs the gradient of label arcs by
            1 + lambda. It changes the gradient only, never the loss.
        delay_penalty: Adds `delay_penalty * ((T - 1) / 2 - t)` to the log-probability of a label
            emitted in frame t (Kang et al. 2023). It changes both, and the loss may be negative.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((1, 2, 2, 2))  # (N, T, U + 1, C)
        >>> np.exp(-alignloss.rnnt_loss(logits, [[1]]))  # Two paths, each of three steps.
        array([0.25])
    """
    return _Call(
        _binding.RNNT,
        arrays.as_scores(scores, "NTUC", targets),
        "NTUC",
        (targets, input_lengths, target_lengths),
        blank=blank,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
    ).loss()


def rnnt_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    blank: int = 0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`rnnt_loss`, and the gradient of its sum. The other arguments are that function's.

    Args:
        out: Receives the gradient. If it is `scores` itself, the gradient takes no new memory.

    Returns:
        The (N,) losses, and a gradient that is (N, T, U + 1, C) and typed like `scores`.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((1, 1, 2, 2))
        >>> loss, gradient = alignloss.rnnt_loss_and_grad(logits, [[1]], out=logits)
        >>> logits[0, 0]  # The only path takes the label, and then the blank.
        array([[ 0.5, -0.5],
               [-0.5,  0.5]])
    """
    return _Call(
        _binding.RNNT,
        arrays.as_scores(scores, "NTUC", targets),
        "NTUC",
        (targets, input_lengths, target_lengths),
        blank=blank,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
    ).loss_and_gradient(out)


def tdt_loss(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    durations: Sequence[int],
    blank: int = 0,
    sigma: float = 0.0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Array:
    """The token-and-duration transducer's loss of each sample, from scores (N, T, U + 1, C + D).

    See Xu et al. (2023), "Efficient Sequence Transduction by Jointly Predicting Tokens and
    Durations". The other arguments and the result are those of `rnnt_loss`.

    Each step chooses a token and a number of frames to move on by, and has the probability
    `p(token) p(duration) exp(-sigma)`. A path ends with a blank that lands exactly on frame T.

    Args:
        durations: The D ascending numbers of frames that the last D scores of a row stand for.
        blank: The blank's class among the C tokens. Negative counts from the last token.
        sigma: Subtracted from the log-probability of every arc, which favours long durations.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((1, 3, 2, 4 + 3))
        >>> alignloss.tdt_loss(logits, [[1]], durations=[0, 1, 2], sigma=0.05).round(4)
        array([4.1557])
    """
    return _Call(
        _binding.TDT,
        arrays.as_scores(scores, "NTUC", targets),
        "NTUC",
        (targets, input_lengths, target_lengths),
        durations=as_durations(durations),
        blank=blank,
        sigma=sigma,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
    ).loss()


def tdt_loss_and_grad(
    scores: ArrayLike,
    targets: Any,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    *,
    durations: Sequence[int],
    blank: int = 0,
    sigma: float = 0.0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`tdt_loss`, and the gradient of its sum. The other arguments are that function's.

    Args:
        out: Receives the gradient. If it is `scores` itself, the gradient takes no new memory.

    Returns:
        The (N,) losses, and a gradient that is (N, T, U + 1, C + D) and typed like `scores`.

    Examples:
        >>> import numpy as np, alignloss
        >>> logits = np.zeros((1, 3, 2, 4 + 3))
        >>> loss, gradient = alignloss.tdt_loss_and_grad(logits, [[1]], durations=[0, 1, 2])
        >>> gradient.shape
        (1, 3, 2, 7)
    """
    return _Call(
        _binding.TDT,
        arrays.as_scores(scores, "NTUC", targets),
        "NTUC",
        (targets, input_lengths, target_lengths),
        durations=as_durations(durations),
        blank=blank,
        sigma=sigma,
        from_logits=from_logits,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
    ).loss_and_gradient(out)


class _Call:
    """A problem, and the arrays that it points at."""

    def __init__(
        self,
        kind: int,
        scores: Array,
        layout: str,
        labels: tuple[Any, Any, Any],
        input_indices: Any = None,
        **options: Any,
    ) -> None:
        self._scores, self._layout = scores, layout
        batch = arrays.batch_major(scores, layout)
        shape = batch.shape
        if input_indices is not None:
            shared = InputIndices(shape, input_indices)
            shape, options = shared.shape, options | shared.options
            labels = (labels[0], shared.lengths_by_target(labels[1]), labels[2])
        self._samples = shape[0]
        self._labels = Labels(shape, *labels)
        self._problem = arrays.describe(kind, batch, self._labels, shape=shape, **options)

    def loss(self) -> Array:
        return self._compute(_binding.GATHER | _binding.LATTICE)

    def loss_and_gradient(self, out: Array | None) -> tuple[Array, Array]:
        scores = self._scores
        self._problem.validate()  # Before the gradient is allocated.
        if out is not None:
            arrays.check_out(out, scores)
        is_direct = out is not None and arrays.can_write_directly(out, scores)
        gradient = out if out is not None and is_direct else np.empty(scores.shape, scores.dtype)
        loss = self._compute(
            _binding.GATHER | _binding.LATTICE | _binding.SCATTER,
            gradient=gradient,
            gradient_strides=arrays.element_strides(arrays.batch_major(gradient, self._layout)),
        )
        if out is None or is_direct:
            return loss, gradient
        out[...] = gradient
        return loss, out

    def _compute(self, stages: int, **buffers: Any) -> Array:
        loss = np.empty(self._samples, arrays.real_type(self._scores))
        self._problem.compute(stages, loss=loss, **buffers)
        return loss
