"""CTC prefix scores for tensors on any device. The work is done on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._binding import check_sizes
from .._hypotheses import scorer
from .._hypotheses.state import PrefixState
from ._core import arguments
from ._core.errors import ArgumentError, translated

_Integers = Tensor | Sequence[int]


class _OnArrays(scorer.CTCPrefixScorer):
    _threads = staticmethod(torch.get_num_threads)


class CTCPrefixScorer:
    """`alignloss.CTCPrefixScorer` for tensors. Scores are on the device of `log_probs`.

    They have no gradient. `log_probs` is (T, N, C), or (N, T, C) with `layout="NTC"`, or (T, C)
    for one sample. It is copied to the CPU once, where all the work is done.

    Examples:
        >>> import torch, alignloss.torch
        >>> log_probs = torch.tensor([[0.5, 0.4, 0.1], [0.5, 0.2, 0.3]]).log()
        >>> scorer = alignloss.torch.CTCPrefixScorer(log_probs)
        >>> state = scorer.start()
        >>> scorer.score(state).exp()  # What the labels may begin with.
        tensor([[0.0000, 0.5000, 0.2500]])
        >>> state = scorer.advance(state, parents=[0, 0], labels=[1, 2])
        >>> scorer.final(state).exp()  # That they are just [1], or just [2].
        tensor([0.3800, 0.2300])
    """

    def __init__(
        self,
        log_probs: Tensor,
        input_lengths: _Integers | None = None,
        blank: int = 0,
        *,
        layout: str = "TNC",
    ) -> None:
        with translated():
            self._scorer = _OnArrays(
                _as_scores(log_probs), _on_host(input_lengths), blank, layout=layout
            )
        self._device = log_probs.device

    def extend(self, log_probs: Tensor, input_lengths: _Integers | None = None) -> None:
        """Takes the frames that follow each sample's last. Every state stays valid, and exact."""
        with translated():
            self._scorer.extend(_as_scores(log_probs), _on_host(input_lengths))

    def start(self) -> PrefixState:
        """N hypotheses: the empty one of each sample."""
        return self._scorer.start()

    def score(self, state: PrefixState, candidates: _Integers | None = None) -> Tensor:
        """(H, K): log P(the labels begin with a hypothesis, followed by a candidate).

        `candidates` is (H, K), or (K,) for all hypotheses alike. Without it, they are all classes.
        """
        with translated():
            scores = self._scorer.score(state, _on_host(candidates))
        return torch.from_numpy(scores).to(self._device)

    def final(self, state: PrefixState) -> Tensor:
        """(H,): log P(the labels are exactly a hypothesis), which is minus its `ctc_loss`."""
        with translated():
            return torch.from_numpy(self._scorer.final(state)).to(self._device)

    def advance(self, state: PrefixState, parents: _Integers, labels: _Integers) -> PrefixState:
        """New hypotheses: number i is `parents[i]` of `state`, followed by `labels[i]`."""
        with translated():
            return self._scorer.advance(state, _on_host(parents), _on_host(labels))


def _as_scores(log_probs: Tensor) -> Any:
    arguments.check_scores("log_probs", log_probs, (2, 3), "(T, N, C), (N, T, C) or (T, C)")
    check_sizes((1, *log_probs.shape)[-3:], (), error=ArgumentError)
    return _on_host(log_probs)


def _on_host(values: Any) -> Any:
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], Tensor):
        return [_on_host(value) for value in values]
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
