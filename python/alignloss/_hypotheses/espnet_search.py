"""The search behind ESPnet's `CTCPrefixScorer`.

ESPnet picks each surviving hypothesis's state with a call of its own. We only note the pick, and
run the recursion for all of them together when they are next scored.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._numpy.arrays import Array
from .steps import Beam, Step, Steps, as_integers

_BLANK, _LOG_ZERO = 0, -1e10
_Centres = tuple[int, int]  # The earliest and the latest frame that a window has been centred on.


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Scored:
    """The state of all hypotheses and candidates of a step."""

    step: Step
    centres: _Centres


@dataclasses.dataclass(slots=True, eq=False)
class Pick:
    """One hypothesis: a row of a beam, or a row of a step with the label that follows it."""

    source: Beam | Scored
    row: int
    centres: _Centres
    label: int = -1


class Search:
    """In the place of `CTCPrefixScoreTH` and `CTCPrefixScore`.

    Since 202611 a window reaches across silence, to `window_labels` frames with a label. In 202610,
    for which that is 0, nothing lies beyond the margin.
    """

    def __init__(
        self, logs: Tensor, lengths: Any, eos: int, margin: int = 0, window_labels: int = 0
    ) -> None:
        self._steps = Steps(logs, lengths, _BLANK, eos, _LOG_ZERO, padding_label=_BLANK)
        self._device, self._dtype = logs.device, logs.dtype
        self._margin, self._window_labels = margin, window_labels
        self._is_heard = np.empty((len(logs), 0), bool)
        self._listen(logs)

    def score(self, y: Tensor, picks: Sequence[Pick | None], ids: Any) -> tuple[Tensor, Scored]:
        known = [pick for pick in picks if pick is not None]
        beam = self._as_beam(known) if known else self._steps.start(len(y))
        length, frames = len(y[0]) - 1, self._steps.table.frames
        window, centres = slice(max(length, 1), frames), (0, 0)
        if self._margin > 0:
            window, centres = self._window(beam, length, known[0].centres if known else (0, 1))
        last_labels = y[:, -1] if isinstance(y, Tensor) else [int(row[-1]) for row in y]
        changes, step = self._steps.score(beam, last_labels, ids, window, length == 0)
        return changes.to(self._device, self._dtype), Scored(step, centres)

    def index_select_state(self, scored: Scored, best: Tensor) -> list[Pick]:
        beam = self._select(scored.step, *self._steps.parents_and_labels(scored.step, best), 0)
        return [Pick(beam, row, scored.centres) for row in range(len(beam.scores))]

    def extend_prob(self, logs: Tensor) -> None:
        """`logs` has all frames so far. Those that we already have stay as they were."""
        if (new := logs[:, self._steps.table.frames :]).shape[1]:
            self._steps.append(new)
            self._listen(new)

    def extend_states(self, picks: Sequence[Pick | None]) -> list[Pick | None]:
        """By ESPnet's rule: only the paths that already end in a blank go on, by more blanks."""
        known = [pick for pick in picks if pick is not None]
        extended = []
        for beam in self._beams(known):
            count, _, held = beam.forward.shape
            forward = np.empty((count, 2, self._steps.table.frames + 1))
            forward[:, :, :held] = beam.forward
            silence = self._steps.table.blanks()[0, held - 1 :].cumsum()
            forward[:, :, held:] = beam.forward[:, 1:, -1:] + silence
            longer = Beam(forward, beam.scores)
            extended += [(longer, row) for row in range(count)]
        rows = iter(extended)
        return [pick and Pick(*next(rows), pick.centres) for pick in picks]

    def _as_beam(self, picks: Sequence[Pick]) -> Beam:
        beams = self._beams(picks)
        return beams[0] if len(beams) == 1 else Beam(*map(np.concatenate, zip(*beams)))

    def _beams(self, picks: Sequence[Pick]) -> list[Beam]:
        """One for each run of picks from the same source. A search has just one."""
        beams = []
        for _, group in itertools.groupby(picks, lambda pick: id(pick.source)):
            run = list(group)
            source, rows = run[0].source, as_integers([pick.row for pick in run])
            if isinstance(source, Beam):
                beams.append(Beam(source.forward[rows], source.scores[rows]))
            else:
                labels = as_integers([pick.label for pick in run])
                beams.append(self._select(source.step, rows, labels, -1))
        return beams

    def _listen(self, logs: Tensor) -> None:
        """A window stretches until it holds some frames whose best class is a label."""
        if self._margin > 0:
            is_label = (logs.argmax(-1) != _BLANK).cpu().numpy()
            is_heard = np.concatenate([self._is_heard, is_label], 1)
            self._is_heard = is_heard & (
                np.arange(is_heard.shape[1]) < self._steps.lengths[:, None]
            )

    def _window(self, beam: Beam, length: int, before: _Centres) -> tuple[slice, _Centres]:
        """Around the frames at which the hypotheses are likeliest to have been spelt."""
        table = self._steps.table
        with np.errstate(over="ignore"):
            peaks = beam.forward[:, 0, 1:].astype(table.logs.dtype).argmax(1)
        earliest, latest = max(int(peaks.min()), before[0]), max(int(peaks.max()), before[1])
        first = min(before[1], max(earliest - self._margin, length, 1))
        end = latest + self._margin + 1
        if end < table.frames:
            heard = self._is_heard.cumsum(1)
            reach = (heard < heard[:, latest, None] + self._window_labels).sum(1) + 1
            end = max(end, int(np.minimum(reach, self._steps.lengths).max()))
        return slice(first, min(end, table.frames)), (earliest, latest)

    def _select(self, step: Step, parents: Array, labels: Array, stand_in: int) -> Beam:
        beam = self._steps.select(step, parents, labels, stand_in)
        end, frames = step.prefixes.window.stop, beam.forward.shape[2] - 1
        if end < frames and self._window_labels:  # Past its window, it goes on by blanks alone.
            blanks = self._steps.table.blanks()[step.prefixes.samples[parents], end:frames]
            beam.forward[:, :, end + 1 :] = (
                beam.forward[:, :1, end, None] + blanks.cumsum(1)[:, None]
            )
        return beam
