"""Which words of a transcript are spoken, and when."""

from __future__ import annotations

import itertools
import statistics
from typing import NamedTuple

import torch

from .audio import Samples
from .model import Model, Piece, Place, Placement, Time
from .transcript import Kind, Word, doubtful_runs

# A recording has no speech if it falls short of both. Noise is often heard as a letter or two.
_LEAST_CONFIDENCE, _LEAST_HEARD_SHARE = 0.3, 0.25
_GAP = Piece("", None)


class Timing(NamedTuple):
    times: dict[Word, Time]  # Of the spoken words, in order.
    placement: Placement
    unspelled: list[Word]


@torch.inference_mode()
def time_words(model: Model, samples: Samples, words: list[Word], open_ends: bool) -> Timing:
    pieces = _pieces(model, words)
    labels = {label for x in pieces.values() if x.spelling for label in x.spelling.labels}
    place = model.hear(samples, labels)

    def without(runs: list[list[Word]]) -> Timing:
        unspoken = {word for run in runs for word in run}
        return _time(place, {k: x for k, x in pieces.items() if k not in unspoken}, open_ends)

    runs = doubtful_runs(words)
    if not any(word.kind is Kind.SPOKEN for word in words):
        runs = []
    timing = without(runs)
    wild = [run for run in runs if not any(pieces[word].spelling for word in run)]
    if len(wild) < len(runs):
        try:
            with_runs = without(wild).times
        except ValueError:  # The recording has no room for them.
            with_runs = {}
        order = list(with_runs)
        place_of = {word: i for i, word in enumerate(order)}
        unheard = [x for x in runs if not _is_heard(x, order, place_of, with_runs, timing.times)]
        timing = without(unheard) if len(unheard) < len(runs) else timing

    spelled = [x.confidence for word, x in timing.times.items() if pieces[word].spelling]
    is_sure = spelled and statistics.fmean(spelled) >= _LEAST_CONFIDENCE
    if not is_sure and timing.placement.heard_share < _LEAST_HEARD_SHARE:
        raise ValueError("the model hears no speech in the recording")
    if not spelled and len(timing.times) > 1:
        raise ValueError(
            "the model can spell no word of the transcript: choose another with --model"
        )
    return timing


def _pieces(model: Model, words: list[Word]) -> dict[Word, Piece]:
    pieces = {}
    for _, group in itertools.groupby(words, lambda word: word.line):
        line = [word for word in group if word.kind is not Kind.UNSPOKEN]
        # A model that knows case would take a line of capitals for abbreviations.
        is_shouted = "".join(word.said for word in line).isupper()
        for word in line:
            said = word.said.lower() if is_shouted else word.said
            pieces[word] = _GAP if word.kind is Kind.GAP else Piece(said, model.speller.spell(said))
    return pieces


def _time(place: Place, pieces: dict[Word, Piece], open_ends: bool) -> Timing:
    ends: list[tuple[Word | None, Piece]] = [(None, _GAP)] * open_ends
    target: list[tuple[Word | None, Piece]] = []
    # Nothing could tell a gap from a wildcard beside it, so that takes its place.
    for _, group in itertools.groupby([*ends, *pieces.items(), *ends], lambda x: not x[1].spelling):
        run = list(group)
        target += [x for x in run if x[1].said] or run[:1]
    placement = place([piece for _, piece in target])
    times = {word: x for (word, piece), x in zip(target, placement.times) if word and piece.said}
    return Timing(times, placement, [word for word in times if not pieces[word].spelling])


def _is_heard(
    run: list[Word],
    order: list[Word],
    place_of: dict[Word, int],
    with_it: dict[Word, Time],
    without_it: dict[Word, Time],
) -> bool:
    """The model must be sure of it, and it must not have taken a neighbour's sounds."""
    if run[0] not in with_it:
        return False
    first, last = place_of[run[0]], place_of[run[-1]]
    neighbours = order[max(first - 1, 0) : first] + order[last + 1 : last + 2]
    return statistics.fmean(with_it[word].confidence for word in run) > 0.5 and all(
        with_it[word].confidence > without_it[word].confidence - 0.15
        for word in neighbours
        if word in without_it
    )
