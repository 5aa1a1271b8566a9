"""From the moments at which a model writes a word to those at which the word begins and ends.

A model writes each label in a brief spike, somewhere within its sound. So each word becomes a row
of broad sounds, with an optional pause after it, and every border between two sounds is sought near
the spikes. The forward-backward algorithm weighs all choices of borders together: by the spikes, by
how long sounds last, and by the audio. A word's edge is the median of its border's posterior.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from .acoustics import BLOCK, CONTEXT_SECONDS, TICK, USUAL_CHANGE, Acoustics, Curve, band_power
from .hearing import Spikes
from .recording import Recording
from .sounds import WILD, Sound, sounds_of
from .spelling import WORD_START

# In seconds.
_LAG = 0.06  # From a sound's start to the middle of its spike.
_LAG_SAVED = 0.015  # After a pause, where a stop has no closure to be heard.
_STRAY, _STRAY_FRAMES, _SPACE_STRAY = 0.035, 0.75, 0.03  # The scales of the spikes' errors.
_LAST_SOUND, _FADE, _LATEST_SPACE = 0.08, 0.055, 0.15
_USUAL_SOUND, _SHORTEST_PAUSE = 0.1, 0.06
_LETTER_SECONDS = 0.07
_SHORTEST_WORD = 0.01
_DELAYS = np.linspace(-0.2, 0.5, 71)

_TRUST_AT_START, _TRUST_AT_END = 1.5, 0.7  # In the spikes at a word's edges, beside those within.
_LENGTHS_SPREAD = 0.6
_PROOF_OF_DELAY = 75
_PAUSE, _ABSENT, _MUTE = 2e-3, 5e-4, 0.5  # Weights beside those of a sound's lengths.
_LONGEST_TICKS = 400  # Longer sounds are all as unlikely.
_WORDS_AT_ONCE, _WORDS_OF_CONTEXT = 100, 3


def find_boundaries(
    words: list[Spikes], frame_seconds: float, seconds: float, recording: Recording | None
) -> list[tuple[float, float]]:
    """Each word's start and end. They are in order, and within the recording's `seconds`."""
    found = []
    for start in range(0, len(words), _WORDS_AT_ONCE):
        first = max(start - _WORDS_OF_CONTEXT, 0)
        stretch = words[first : start + _WORDS_AT_ONCE + _WORDS_OF_CONTEXT]
        edges = _Stretch(stretch, frame_seconds, seconds, recording).edges()
        found += edges[start - first :][:_WORDS_AT_ONCE]
    # Each edge is a median of its own, so a word that was squeezed in may have no length yet.
    least = np.arange(1, 2 * len(found) + 1) // 2 * min(_SHORTEST_WORD, seconds / (len(found) + 1))
    slack = np.maximum.accumulate(np.ravel(found) - least).clip(0, seconds - least.max(initial=0))
    return [(start, end) for start, end in (slack + least).round(3).reshape(-1, 2).tolist()]


def letter_edges(text: str, start: float, end: float, spikes: Spikes | None) -> list[float]:
    """Where each character begins, and the last ends. Punctuation takes no time."""
    is_letter = [x.isalnum() for x in text]
    tokens = [time for name, time in (spikes.tokens if spikes else ()) if name.isalnum()]
    edges = np.linspace(start, end, sum(is_letter) + 1)
    if len(tokens) == sum(is_letter):
        edges[1:-1] = np.clip(np.array(tokens[1:]) - _LAG / 2, start, end)
    places = [*itertools.accumulate(is_letter, initial=0)]
    return [*edges[places[:-1]].tolist(), end]


class _Weights(NamedTuple):
    """One for each tick from `first`."""

    first: int
    values: Curve

    def median(self, others: Curve) -> float:
        sums = np.append(0, (self.values * others).cumsum())
        return float(self.first - 0.5 + np.interp(sums[-1] / 2, sums, np.arange(len(sums))))


class _Border(NamedTuple):
    """A sound ends here. Between words, it may give way to the next one or to a pause."""

    before: Sound
    direct: _Weights
    into_pause: _Weights | None = None
    out_of_pause: Curve | None = None  # On the ticks of `direct`.


class _Stretch:
    def __init__(
        self, words: list[Spikes], frame_seconds: float, seconds: float, recording: Recording | None
    ) -> None:
        self._frame = frame_seconds
        self._stray = _STRAY + _STRAY_FRAMES * frame_seconds
        self._reach = 0.1 + 2 * frame_seconds
        self._origin = max(int((words[0].start - 2 * CONTEXT_SECONDS) / TICK) // BLOCK * BLOCK, 0)
        last = int(min(words[-1].end + 2 * CONTEXT_SECONDS, seconds) / TICK)
        self._times = np.arange(min(self._origin, last), last + 1) * TICK
        ticks = len(self._times)
        power = recording and band_power(recording.samples, recording.rate, self._origin, ticks)
        self._heard = Acoustics(ticks, power)
        self._words = self._on_time(words)
        self._unspent = np.exp(USUAL_CHANGE * bool(recording) - self._heard.change)

    def edges(self) -> list[tuple[float, float]]:
        borders = self._borders()
        forward: list[tuple[_Weights, _Weights | None, Curve]] = []
        reached = None
        for i, (before, direct, into, out) in enumerate(borders):
            direct = self._arrive(reached, before, direct)
            paused = np.zeros(len(direct.values))
            if into and out is not None:
                into = self._arrive(reached, before, into)
                is_inner = 0 < i < len(borders) - 1
                paused = out * (_carry(into, direct, _pause_lengths()) if is_inner else 1)
            forward.append((direct, into, paused))
            reached = _Weights(direct.first, _normalised(direct.values + paused))

        ticks: list[float] = []
        later = np.ones(len(borders[-1].direct.values))
        for i in reversed(range(len(borders))):
            (before, direct, into, out), (joined, ended, paused) = borders[i], forward[i]
            ways = [_Weights(direct.first, direct.values * later)]
            if into and ended and out is not None:
                resumed, after_end = _Weights(direct.first, out * later), np.ones(len(into.values))
                if 0 < i < len(borders) - 1:
                    after_end = _carry(resumed, into, _pause_lengths(), is_backward=True)
                ways.append(_Weights(into.first, into.values * after_end))
                if paused @ later > joined.values @ later:
                    ticks += [_Weights(direct.first, paused).median(later), ended.median(after_end)]
                else:
                    ticks += [joined.median(later)] * 2
            if i:
                earlier = borders[i - 1].direct
                later = _normalised(np.sum([self._last(x, earlier, before, True) for x in ways], 0))
        times = (self._times[0] + TICK * np.array(ticks[-2:0:-1])).tolist()
        return list(zip(times[::2], times[1::2]))

    def _arrive(self, reached: _Weights | None, sound: Sound, own: _Weights) -> _Weights:
        if reached is None:
            return own
        return _Weights(own.first, own.values * self._last(reached, own, sound))

    def _last(
        self, start: _Weights, end: _Weights, sound: Sound, is_backward: bool = False
    ) -> Curve:
        """Carries the weights of one border over a sound, to the ticks of its other border."""
        carried = _carry(start, end, _sound_lengths(sound.is_any_length), is_backward)
        # The sound may be absent. Its two borders are then one change in the audio, and not two.
        low = max(start.first, end.first)
        high = max(min(start.first + len(start.values), end.first + len(end.values)), low)
        absent = start.values[low - start.first : high - start.first] * self._unspent[low:high]
        share = _MUTE if sound.is_often_mute else _ABSENT
        carried[low - end.first : high - end.first] += share * absent
        return carried + 1e-100

    def _on_time(self, words: list[Spikes]) -> list[Spikes]:
        """Some models, such as those for streaming, write everything late. The audio shows it."""
        rows = [
            (sound, time) for word in words for sound, time, _ in self._sounds(word, word.end + 1)
        ]
        starts = np.array([time for _, time in rows]) - self._times[0]
        ends = np.minimum(np.append(starts[1:], np.inf), starts + _USUAL_SOUND)
        ticks = np.round((np.array([starts, ends])[..., None] - _DELAYS) / TICK).astype(np.int64)
        fits = np.zeros(len(_DELAYS))
        for kind in {sound for sound, _ in rows}:
            fits += self._heard.fit(kind, *ticks[:, [sound == kind for sound, _ in rows]]).sum(0)
        # Chance gains more from stray spikes, and grows with the root of their number.
        proof = _PROOF_OF_DELAY * self._stray * len(rows) ** 0.5
        if fits.max() <= fits[abs(_DELAYS) <= _LAG / 2].max() + proof:
            return words
        return [word.earlier_by(_DELAYS[fits.argmax()]) for word in words]

    def _borders(self) -> list[_Border]:
        borders = []
        last: tuple[Spikes, Sound, float] | None = None
        for word, following in itertools.zip_longest(self._words, self._words[1:]):
            sounds = self._sounds(word, following.start if following else np.inf)
            sound, time, _ = sounds[0]
            borders.append(self._between_words(last, (sound, time)))
            for after, time, is_spike in sounds[1:]:
                ticks = self._ticks(time - self._reach, time + self._reach)
                weights = self._heard.passage(sound, after, ticks) + is_spike * self._near(
                    ticks, time
                )
                borders.append(
                    _Border(sound, _Weights(ticks.start, np.exp(weights - weights.max())))
                )
                sound = after
            last = word, sound, time if word.tokens else max(time, word.end - 2 * _LAG)
        return [*borders, self._between_words(last, None)]

    def _sounds(self, word: Spikes, next_start: float) -> list[tuple[Sound, float, bool]]:
        """When the spikes say that each begins, and whether it has a spike of its own."""
        shift = self._frame / 2 - _LAG
        if not word.tokens:
            return [(WILD, word.start + shift, True)]
        names = [name.lstrip(WORD_START) for name, _ in word.tokens]
        starts = [*(start for _, start in word.tokens), next_start]
        letters = [
            (start + shift + i * min(_LETTER_SECONDS, (end - start) / len(name)), i == 0)
            for name, (start, end) in zip(names, itertools.pairwise(starts))
            for i in range(len(name))
        ]
        return [(sound, *letters[i]) for i, sound in sounds_of("".join(names))]

    def _between_words(
        self, last: tuple[Spikes, Sound, float] | None, first: tuple[Sound, float] | None
    ) -> _Border:
        """`last` is the word before with its last sound, and `first` the next word's first."""
        heard, ends, starts = self._heard, slice(0, 1), slice(0, 1)
        into = out = np.zeros(1)
        if first:
            after, start = first
            starts = self._ticks(start - self._reach - 0.15, start + self._reach)
            out = heard.passage(None, after, starts) + _TRUST_AT_START * self._near(
                starts, start + _LAG_SAVED
            )
        if last:
            word, before, time = last
            ends = self._ticks(
                time - self._reach, min(time + 0.6, start + self._reach if first else np.inf)
            )
            end = max(word.end, time + _LAST_SOUND) + _FADE
            into = heard.passage(before, None, ends) + self._past(ends, word)
            into += _TRUST_AT_END * self._near(ends, end)
        direct = np.full(len(out), -np.inf)
        if first and last:
            direct = heard.passage(before, after, starts) + self._past(starts, word)
            direct += _TRUST_AT_START * self._near(starts, start)
            is_overdue = self._times[starts] > end + _USUAL_SOUND
            direct += _TRUST_AT_END * is_overdue * self._near(starts, end + _USUAL_SOUND)
        peak = max(direct.max(), into.max() + out.max())
        return _Border(
            before if last else WILD,
            _Weights(starts.start, np.exp(direct - peak)),
            _Weights(ends.start, np.exp(into - into.max())),
            np.exp(out + into.max() - peak) + 1e-100,
        )

    def _ticks(self, start: float, end: float) -> slice:
        low, high = (round((x - self._times[0]) / TICK) for x in (start, end))
        low = min(max(low, 0), len(self._times) - 1)
        return slice(low, min(max(high, low + 1), len(self._times)))

    def _near(self, ticks: slice, time: float) -> Curve:
        return -abs(self._times[ticks] - time) / self._stray

    def _past(self, ticks: slice, word: Spikes) -> Curve:
        """A word is seldom over before its last spike, or before the model writes the space."""
        times = self._times[ticks]
        last = word.tokens[-1][1] if word.tokens else word.end - self._frame
        weights = np.minimum(times - last, 0) / self._stray
        # Some models write it only as the next word begins.
        if word.separator is None or word.separator > word.end + _LATEST_SPACE:
            return weights
        return weights + np.minimum(times - word.separator, 0) / _SPACE_STRAY


def _carry(start: _Weights, end: _Weights, lengths: Curve, is_backward: bool = False) -> Curve:
    """For each tick of `end`, the sum of `start`'s weights, each times that of its distance."""
    offset = end.first - start.first
    distances = np.arange(offset - len(start.values) + 1, offset + len(end.values))
    weights = lengths.take(-distances if is_backward else distances, mode="clip")
    return np.convolve(weights, start.values, "valid")


def _normalised(weights: Curve) -> Curve:
    return weights / float(weights.sum())


@functools.cache
def _sound_lengths(is_any_length: bool) -> Curve:
    """Log-normal, with a long tail for a sound that is held."""
    seconds = np.arange(1, _LONGEST_TICKS) * TICK
    usual = _normalised(
        np.exp(-0.5 * (np.log(seconds / _USUAL_SOUND) / _LENGTHS_SPREAD) ** 2) / seconds
    )
    held = 1e-3 * np.exp(-seconds / 0.2) + 1e-9
    return np.append(0, np.full(len(seconds), 0.01) if is_any_length else usual + held)


@functools.cache
def _pause_lengths() -> Curve:
    return np.where(np.arange(_LONGEST_TICKS) * TICK >= _SHORTEST_PAUSE, _PAUSE, 0)
