"""Which words of a transcript are spoken, and when."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .boundaries import find_boundaries
from .hearing import GAP, Hearing, NoRoom, Piece, Placement, Spikes
from .recording import Recording
from .search import Layout, choose
from .spelling import Speller
from .transcript import Kind, Transcript, Word, is_speakable

# A recording has no speech if it falls short of both. Noise is often heard as a letter or two.
_LEAST_CONFIDENCE, _LEAST_HEARD_SHARE = 0.3, 0.12
_FEWEST_GAP_LETTERS = 3
_JUDGED_LETTERS = 20  # About four words.
_WILDCARD_LETTERS = 12  # The most that one of its characters stands for, as 7 for seven hundred.
_ASIDES = (Kind.PERHAPS_SPOKEN, Kind.ECHO)

Target = list[tuple[Word | None, Piece]]  # A gap that nobody typed has no word.


class Time(NamedTuple):
    start: float  # In seconds.
    end: float
    confidence: float


class Timing(NamedTuple):
    transcript: Transcript
    seconds: float  # The recording's length.
    times: dict[Word, Time]  # Of the spoken words, in order.
    spikes: dict[Word, Spikes]
    extra_letters: dict[Word, float]  # Heard after a word and within its row, but not typed.
    gaps: list[tuple[float, float]]
    unheard: list[Word]  # They are in the text as speech, and not in the recording.
    unspelled: list[Word]
    placement: Placement

    def shown_words(self) -> list[Word]:
        """All but the rows that rolling captions only show again."""
        rows = {word.place for word in self.times}
        return [x for x in self.transcript.words if x.kind is not Kind.ECHO or x.place in rows]

    def confidence_of(self, words: list[Word]) -> float:
        """The fit of their worst stretch, where a letter that is heard and not typed counts 0."""
        letters: list[float] = []
        for word in filter(self.times.__contains__, words):
            letters += [self.spikes[word].fit] * len(word.said)
            letters += [0] * round(self.extra_letters[word])
        size = min(len(letters), _JUDGED_LETTERS)
        return round(float(np.convolve(letters, np.ones(size), "valid").min() / size), 3)


def time_words(
    transcript: Transcript,
    speller: Speller,
    hear: Callable[[set[int]], Hearing],
    recording: Recording | None,
    open_ends: bool,
    is_forced: bool = False,
) -> Timing:
    """If it `is_forced`, every word gets a time, however badly it fits."""
    pieces = _pieces(speller, transcript.words)
    hearing = hear({label for x in pieces.values() if x.spelling for label in x.spelling.labels})
    candidates = _candidates(pieces)
    if (
        not is_forced
        and len(candidates) > 1
        and not any(pieces[word].spelling for word in candidates)
    ):
        raise ValueError("the model can spell no word of the transcript: choose another model")
    targets = [
        (order, _target(hearing, order.words, pieces, candidates, open_ends, is_forced))
        for order in transcript.orders()
    ]
    transcript, target = max(targets, key=lambda x: sum(bool(piece.said) for _, piece in x[1]))
    placement = hearing.place([piece for _, piece in target])
    if hearing.may_miss_speech:
        target, placement = _with_missed_rows(hearing, transcript, pieces, target, placement)
    if not is_forced:
        _require_speech(hearing, [pieces[word] for word in candidates], target, placement)

    # A gap that has speech in it takes its sounds like a word, so that no neighbour does.
    sounding = [
        (word, piece, spikes)
        for (word, piece), spikes in zip(target, placement.spikes)
        if piece.said or spikes.extra_letters >= _FEWEST_GAP_LETTERS
    ]
    edges = find_boundaries(
        [spikes for *_, spikes in sounding], hearing.frame_seconds, hearing.seconds, recording
    )
    times, gaps = {}, []
    for (word, piece, spikes), (start, end) in zip(sounding, edges):
        if word and piece.said:
            times[word] = Time(start, end, spikes.confidence)
        else:
            gaps.append((start, end))
    unheard = [x for x in transcript.words if x.kind is Kind.SPOKEN and x not in times]
    unspelled = [word for word in times if not pieces[word].spelling]
    extra = _extra_letters(target, placement.spikes)
    spikes_of = {word: spikes for word, _, spikes in sounding if word}
    return Timing(
        transcript, hearing.seconds, times, spikes_of, extra, gaps, unheard, unspelled, placement
    )


def _pieces(speller: Speller, words: list[Word]) -> dict[Word, Piece]:
    pieces = {}
    for _, group in itertools.groupby(words, lambda word: word.line):
        line = [word for word in group if any(map(is_speakable, word.said))]
        # A model that knows case would take a line of capitals for abbreviations.
        is_shouted = "".join(word.said for word in line).isupper()
        for word in line:
            said = word.said.lower() if is_shouted else word.said
            pieces[word] = Piece(said, speller.spell(said, word.is_joined), word.is_joined)
    return pieces


def _candidates(pieces: dict[Word, Piece]) -> dict[Word, bool]:
    """The words that the model is asked about, and whether each may as well be unspoken.

    It cannot tell whether wildcards alone are spoken. So they are not if they look like a mark, or
    if they are a cue's second row in another script, which is a translation.
    """
    has_plain_words = any(word.kind is Kind.SPOKEN for word in pieces)
    spelled_lines = {
        word.line for word, x in pieces.items() if x.spelling and word.kind is Kind.SPOKEN
    }
    spelled_rows = {word.place for word, x in pieces.items() if x.spelling or x.said[0].isdigit()}
    found: dict[Word, bool] = {}
    for (kind, (line, row)), group in itertools.groupby(pieces, lambda x: (x.kind, x.place)):
        run, is_aside = list(group), has_plain_words and kind in _ASIDES
        is_translation = len(run) > 1 and line in spelled_lines and (line, row) not in spelled_rows
        if any(pieces[word].spelling for word in run) or not (is_aside or is_translation):
            found |= dict.fromkeys(run, is_aside)
    return found


def _target(
    hearing: Hearing,
    typed: list[Word],
    pieces: dict[Word, Piece],
    candidates: dict[Word, bool],
    open_ends: bool,
    is_forced: bool,
) -> Target:
    words: list[Word] = []
    stars = {}
    for word in typed:
        if word.kind is Kind.GAP:
            stars[len(words)] = word
        elif word in candidates:
            words.append(word)
    rows = [0, *(end for _, end, _ in _runs([word.place for word in words]) if not is_forced)]
    runs = _runs([candidates[word] and word.place for word in words])
    layout = Layout(rows, [(i, j) for i, j, is_aside in runs if is_aside], set(stars), open_ends)
    choice = choose(hearing.evidence([pieces[word] for word in words]), layout)

    gaps = choice.gaps | set(stars) | ({0, len(words)} if open_ends else set())
    target: Target = []
    for j in range(len(words) + 1):
        if j in gaps:
            target.append((stars.get(j), GAP))
        if j < len(words) and choice.is_spoken[j]:
            target.append((words[j], pieces[words[j]]))
    return _with_gaps_merged(target) or [(None, GAP)]


def _runs(keys: list[object]) -> Iterator[tuple[int, int, object]]:
    start = 0
    for key, group in itertools.groupby(keys):
        yield start, (start := start + len(list(group))), key


def _with_gaps_merged(target: Target) -> Target:
    """Of several in a row, one that was typed stays."""
    kept: Target = []
    for is_gap, group in itertools.groupby(target, lambda x: not x[1].said):
        run = list(group)
        kept += [max(run, key=lambda x: x[0] is not None)] if is_gap else run
    return kept


def _with_missed_rows(
    hearing: Hearing,
    transcript: Transcript,
    pieces: dict[Word, Piece],
    target: Target,
    placement: Placement,
) -> tuple[Target, Placement]:
    """Takes back the rows that the model finds when it is told them, clear of the other words."""
    found = {word: x for (word, piece), x in zip(target, placement.spikes) if word and piece.said}
    missed = [x for x in transcript.words if x.kind is Kind.SPOKEN and x not in found]
    order = {word: i for i, word in enumerate(transcript.words)}

    def with_words(words: list[Word]) -> tuple[Target, Placement]:
        keys = itertools.accumulate((order[word] if word else -1 for word, _ in target), max)
        keyed = [*zip(keys, target), *((order[word], (word, pieces[word])) for word in words)]
        longer = _with_gaps_merged([entry for _, entry in sorted(keyed, key=lambda x: x[0])])
        return longer, hearing.place([piece for _, piece in longer])

    with contextlib.suppress(NoRoom):
        if missed := [word for word in missed if pieces[word].spelling]:
            longer, trial = with_words(missed)
            spikes = {word: x for (word, _), x in zip(longer, trial.spikes)}
            taken = []
            for _, group in itertools.groupby(missed, lambda word: word.place):
                row = list(group)
                start, end = spikes[row[0]].start, spikes[row[-1]].end
                is_sure = statistics.fmean(spikes[word].confidence for word in row) > 0.5
                if is_sure and not any(start < (x.start + x.end) / 2 < end for x in found.values()):
                    taken += [word for word in pieces if word.place == row[0].place]
            if taken := [word for word in taken if word.kind is Kind.SPOKEN]:
                return with_words(taken)
    return target, placement


def _require_speech(
    hearing: Hearing, typed: list[Piece], target: Target, placement: Placement
) -> None:
    spelled = [x.confidence for (_, piece), x in zip(target, placement.spikes) if piece.spelling]
    if spelled and statistics.fmean(spelled) >= _LEAST_CONFIDENCE:
        return
    if not any(piece.said for _, piece in target):
        hearing.place(typed)  # If the text is too long for the recording, this says so.
    if hearing.letters_heard < _LEAST_HEARD_SHARE * sum(len(piece.said) for piece in typed):
        raise ValueError("the model hears no speech in the recording")


def _extra_letters(target: Target, spikes: list[Spikes]) -> dict[Word, float]:
    extra = {}
    for i, ((word, piece), own) in enumerate(zip(target, spikes)):
        if word and piece.said:
            allowed = 0 if piece.spelling else _WILDCARD_LETTERS * len(piece.said)
            extra[word] = max(own.extra_letters - allowed, 0)
        elif word is None and 0 < i < len(target) - 1:
            before, after = target[i - 1][0], target[i + 1][0]
            if before and after and before.line == after.line:
                extra[before] += own.extra_letters
    return extra
