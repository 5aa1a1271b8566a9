"""Which parts of a transcript are spoken, and where there is speech that it leaves out.

This is CTC's best path, through a graph with two more kinds of arc. Between any two words the path
may enter a gap, which matches any speech, and it may jump over a whole row of the text. Each has a
price, in the unit of the scores: the natural logarithm of a probability.

The core's search has no such arcs, and is far faster. So it goes first, and this one searches only
the stretches between the places where that path fits well.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import ctc_align

Scores = NDArray[np.float32]

# The first columns of the scores. A gap's is `ANYTHING`.
BLANK, ANY_LETTER, ANY_WORD, ANYTHING, FIRST_LABEL = range(5)
WILDCARD = [ANY_LETTER, ANY_WORD]  # The labels of a word that the model cannot spell.
WILD_PRICE = 0.7  # Of each frame of speech in a gap, so that a sure label keeps its frames.

# A letter that is forced where it is not spoken costs about 10, and a misheard one less.
_GAP_BETWEEN_ROWS, _GAP_IN_ROW = 6.0, 25.0
_UNSPOKEN_ROW, _UNSPOKEN_LETTER = 6.0, 3.0
_SPOKEN_ASIDE = 3.0
_SURE, _DOUBT = 0.9, 6
_WORST_SCORE = -12.0  # Some models are far surer of their mistakes than others.
_STATES_AT_ONCE = 2**22

_NEAR_LABELS, _FAR_LABELS, _GOOD_FIT = 15, 300, 0.4  # That price a label, near and far.


class Evidence(NamedTuple):
    scores: Scores  # (frames, columns): log-probabilities, less the frame's best.
    labels: list[list[int]]  # Each word's columns.
    letters: list[int]  # How many each word has. A wildcard has none.
    sureness: float = 1  # The mean probability of the letters that the model hears.


class Layout(NamedTuple):
    """Junction j lies before word j. There is one more after the last word."""

    rows: list[int]  # A row, which may be unspoken, lies from each of these junctions to the next.
    asides: list[tuple[int, int]]  # From junction to junction. Each may as well be unspoken.
    free_gaps: set[int]
    open_ends: bool


class Choice(NamedTuple):
    is_spoken: NDArray[np.bool_]  # For each word.
    gaps: set[int]  # Junctions.


def wild_columns(blank: Scores, space: Scores, any_letter: Scores, pause_frames: int) -> Scores:
    """(frames, `FIRST_LABEL`). Beside a gap, a wildcard takes the speech up to the next pause."""
    letter, between = any_letter - np.float32(WILD_PRICE), np.maximum(blank, space)
    anything, is_heard = np.maximum(between, letter), any_letter > between
    frames = np.arange(len(blank))
    is_pause = frames - np.maximum.accumulate(np.where(is_heard, frames, 0)) > pause_frames
    columns = [blank, letter + 0.01, anything + 0.01 * is_heard - is_pause, anything]
    return np.stack(columns, 1).astype(np.float32)


def choose(evidence: Evidence, layout: Layout) -> Choice:
    scores = np.maximum(evidence.scores, _WORST_SCORE)
    text = _Text.of(evidence, layout)
    choice = Choice(~text.is_aside, set())
    for (first, start, before), (last, end, after) in itertools.pairwise(_cuts(scores, text)):
        if after - before > _SPOKEN_ASIDE:  # Or no other arc could pay for itself.
            choice.is_spoken[first:last], gaps = _Graph(text, first, last).search(scores[start:end])
            choice.gaps.update(first + gap for gap in gaps)
    return choice


class _Text(NamedTuple):
    labels: list[list[int]]
    is_aside: NDArray[np.bool_]
    gap_prices: Scores  # For each junction.
    rows: NDArray[np.int64]
    row_prices: NDArray[np.float64]
    asides: NDArray[np.int64]  # (asides, 2)

    @classmethod
    def of(cls, evidence: Evidence, layout: Layout) -> _Text:
        is_aside = np.zeros(len(evidence.labels), bool)
        for first, last in layout.asides:
            is_aside[first:last] = True
        gap_prices = np.full(len(is_aside) + 1, _GAP_IN_ROW, np.float32)
        gap_prices[layout.rows] = _GAP_BETWEEN_ROWS
        gap_prices[[0, -1]] = 0 if layout.open_ends else np.inf
        gap_prices[list(layout.free_gaps)] = 0
        letters, words = (
            np.diff(np.append(0, np.cumsum(~is_aside * x))[layout.rows])
            for x in (np.array(evidence.letters), 1)
        )
        # In loud noise a model misses much that is said, and is unsure of the rest.
        doubt = 1 + _DOUBT * max(_SURE - evidence.sureness, 0)
        row_prices = (words > 0) * (_UNSPOKEN_ROW + round(_UNSPOKEN_LETTER * doubt) * letters)
        asides = np.array(layout.asides, np.int64).reshape(-1, 2)
        return cls(evidence.labels, is_aside, gap_prices, np.array(layout.rows), row_prices, asides)


def _cuts(scores: Scores, text: _Text) -> list[tuple[int, int, float]]:
    """Where the plain best path is surely right: a junction, its frame, and the price so far."""
    words = np.flatnonzero(~text.is_aside)
    # Each of these follows a word, and so does any aside up to the next one.
    may_gap = np.minimum.reduceat(text.gap_prices, [0, *(words + 1)]) <= _GAP_BETWEEN_ROWS
    target = [ANYTHING] * int(may_gap[0])
    firsts = []
    for word, has_gap in zip(words, may_gap[1:]):
        firsts.append(len(target))
        target += text.labels[word] + [ANYTHING] * int(has_gap)
    cuts, last = [(0, 0, 0.0)], (len(text.labels), len(scores))
    found = ctc_align(scores[:, None], [target], from_logits=False)
    if not len(words) or not np.isfinite(found.log_prob[0]):
        return [*cuts, (*last, math.inf)]

    path, prices = found.path[0], -found.frame_log_probs[0].astype(np.float64)
    onsets = np.flatnonzero((np.diff(path, prepend=BLANK) != 0) & (path != BLANK))[firsts]
    paid = np.append(0, prices.cumsum())
    misfit = np.append(0, (prices * (path != ANYTHING)).cumsum())[[*onsets, len(path)]]
    places = np.array([*firsts, len(target)])

    def fits(low: NDArray[np.int64], high: NDArray[np.int64]) -> NDArray[np.bool_]:
        i = np.maximum(np.searchsorted(places, low, "right") - 1, 0)
        j = np.minimum(np.searchsorted(places, high), len(words))
        fit: NDArray[np.bool_] = misfit[j] - misfit[i] < _GOOD_FIT * (places[j] - places[i])
        return fit

    # An unspoken row may share a phrase with what is said, so the rest of the row must fit too.
    rows = np.append(text.rows, len(text.labels))
    row = np.searchsorted(rows, words, "right")
    row_start, row_end = (places[np.searchsorted(words, rows[i])] for i in (row - 1, row))
    here = places[:-1]
    is_cut = fits(here - _NEAR_LABELS, here + _NEAR_LABELS) & (here > row_start)
    is_cut &= fits(np.maximum(row_start, here - _FAR_LABELS), here)
    is_cut &= fits(here, np.minimum(row_end, here + _FAR_LABELS))
    # Rows of one word have no inside, so many of them must fit together.
    is_cut |= (
        fits(here - 4 * _NEAR_LABELS, here)
        & fits(here, here + 4 * _NEAR_LABELS)
        & ((here == row_start) & (row_end - here < _NEAR_LABELS) & (here > places[0]))
    )
    cuts += zip(words[is_cut].tolist(), onsets[is_cut].tolist(), paid[onsets[is_cut]].tolist())
    return [*cuts, (*last, paid[-1])]


class _State(NamedTuple):
    """The best score of a path that ends in each place."""

    label: Scores
    blank: Scores  # Before each label, and after the last.
    gap: Scores  # At each junction.


class _Graph:
    """Of the words from one junction to another."""

    def __init__(self, text: _Text, first: int, last: int) -> None:
        words = text.labels[first:last]
        self._labels = np.concatenate(words)
        self.places = np.cumsum([0, *map(len, words)])  # Of each junction among the labels.
        self.gap_prices = text.gap_prices[first : last + 1]
        low, high = np.searchsorted(text.rows, [first, last + 1])
        self._rows = text.rows[low:high] - first
        self._row_sums = np.append(0, text.row_prices[low : max(high - 1, low)].cumsum())
        is_inside = (text.asides[:, 0] >= first) & (text.asides[:, 1] <= last)
        self._asides = (text.asides[is_inside] - first).T
        self.tolls = np.zeros(len(self._labels), np.float32)
        self.tolls[self.places[self._asides[0]]] = _SPOKEN_ASIDE

    def search(self, scores: Scores) -> tuple[NDArray[np.bool_], set[int]]:
        """Only every so many frames' states are kept, and the rest are computed again."""
        sizes = (len(self._labels), len(self._labels) + 1, len(self.places))
        state = _State(*(np.full(size, -np.inf, np.float32) for size in sizes))
        state.blank[0] = 0
        block = max(math.isqrt(len(scores)), _STATES_AT_ONCE // sizes[1], 1)
        starts = range(0, len(scores), block)
        checkpoints = [state]
        for start in starts[1:]:
            for row in scores[start - block : start]:
                state = self._advance(state, row)
            checkpoints.append(state)

        walk = _Walk(self)
        for start in reversed(starts):
            rows = scores[start : start + block]
            states = list(itertools.accumulate(rows, self._advance, initial=checkpoints.pop()))
            if start == starts[-1]:
                walk.leave_junction(states[-1], len(self.places) - 1)
            for before in reversed(states[:-1]):
                walk.step_back(before)
        return walk.is_spoken, walk.gaps

    def _advance(self, state: _State, row: Scores) -> _State:
        arrive = state.blank.copy()
        np.maximum(arrive[1:], state.label, out=arrive[1:])
        junctions = self.jump(np.maximum(arrive[self.places], state.gap), 1)
        arrive[self.places] = junctions
        label = np.maximum(arrive[:-1] - self.tolls, state.label)
        label += row.take(self._labels)
        arrive += row[BLANK]
        return _State(
            label, arrive, np.maximum(state.gap, junctions - self.gap_prices) + row[ANYTHING]
        )

    def jump(self, scores: NDArray[np.floating], scale: int) -> NDArray[np.floating]:
        """Takes, in place, the arcs that pass over text and no frame."""
        sources, ends = self._asides
        if len(sources):
            scores[ends] = np.maximum(scores[ends], scores[sources])
        if len(self._rows) > 1:
            sums = self._row_sums * scale
            scores[self._rows] = np.maximum.accumulate(scores[self._rows] + sums) - sums
        if len(sources):
            scores[ends] = np.maximum(scores[ends], scores[sources])
        return scores


class _Walk:
    """Follows the best path back from its end."""

    def __init__(self, graph: _Graph) -> None:
        self._graph = graph
        self._junction_at = {place: j for j, place in enumerate(graph.places.tolist())}
        self.is_spoken = np.ones(len(graph.places) - 1, bool)
        self.gaps: set[int] = set()
        self._kind, self._index = "blank", 0

    def step_back(self, before: _State) -> None:
        kind, i, graph = self._kind, self._index, self._graph
        junction = i if kind == "gap" else self._junction_at.get(i)
        if junction is None:
            arrival = max(before.blank[i], before.label[i - 1])
            if kind == "blank" or arrival > before.label[i]:
                self._arrive_at(before, i)
            return
        if kind != "blank":
            stay, toll = (
                (before.gap[i], graph.gap_prices[i])
                if kind == "gap"
                else (before.label[i], graph.tolls[i])
            )
            if stay >= graph.jump(self._own_scores(before), 1)[junction] - toll:
                return
        self.leave_junction(before, junction)

    def leave_junction(self, state: _State, junction: int) -> None:
        # Each score carries its junction's number through the jumps, in its lowest digits.
        count = len(state.gap)
        marked = np.round(self._own_scores(state).astype(np.float64) * 64) * count + np.arange(
            count
        )
        best = self._graph.jump(marked, 64 * count)[junction]
        source = int(best % count) if np.isfinite(best) else junction
        self.is_spoken[source:junction] = False
        place = self._graph.places[source]
        self._arrive_at(state, place)
        if state.gap[source] > getattr(state, self._kind)[self._index]:
            self._kind, self._index = "gap", source
            self.gaps.add(source)

    def _own_scores(self, state: _State) -> Scores:
        places = self._graph.places
        scores: Scores = np.maximum(state.blank[places], state.gap)
        scores[1:] = np.maximum(scores[1:], state.label[places[1:] - 1])
        return scores

    def _arrive_at(self, state: _State, place: int) -> None:
        is_from_label = place > 0 and state.label[place - 1] > state.blank[place]
        self._kind, self._index = ("label", place - 1) if is_from_label else ("blank", place)
