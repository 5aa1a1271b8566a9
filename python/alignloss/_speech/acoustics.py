"""How well each moment of a recording suits each kind of sound, and a change between two."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .recording import Samples
from .sounds import Sound

Curve = NDArray[np.float64]

TICK = 0.005  # The seconds from one moment to the next.
BLOCK = 10  # In ticks. A stretch that begins at a multiple is judged as the whole would be.
CONTEXT_SECONDS = 0.8  # Levels are judged against the loudest and the quietest within this.

_WINDOW_SECONDS, _BANDS, _TOP_HERTZ = 0.016, 24, 8000
_LOW, _MIDDLE, _HIGH = slice(8), slice(12), slice(17, None)  # To 0.9 and 1.8 kHz, and from 3.6.
_STEP_TICKS, _TICKS_AT_ONCE = 4, 4096

# In decibels.
_RANGE = 55  # Anything further below the peak is silence, however the recording was cleaned.
_VOWEL_TO_STOP = 30
_QUIET_ABOVE_FLOOR, _QUIET_BELOW_PEAK = 13, 38
_MASKED, _CLEAR = 10, 30  # How far speech stands out from the noise.

# What each clue counts for: at a border, and in each tick of a sound.
_CHANGE, _CHANGE_OF_LEVEL, _CHANGE_OF_HISS = 2.5, 4, 6
_CHANGE_AT_PAUSE, _RISE_AT_PAUSE = 0.75, 2
_LEVEL, _HISS, _QUIET, _CLOSURE = 0.22, 0.25, 0.3, 0.1
USUAL_CHANGE = 5  # The log-weight of the change at an ordinary border.


class Acoustics:
    """Each curve is a log-weight for each tick. With no spectrum, all are flat."""

    def __init__(self, ticks: int, power: NDArray[np.float32] | None) -> None:
        self.change = self._level = self._hiss = self._quiet = self._clarity = np.zeros(ticks)
        self._louder = self._more_hiss = self._rise = self.change
        self._sums: dict[Sound | None, Curve] = {}
        if power is None:
            return
        peak = _smoothed(_nearby(np.max, power.max(1)), 101)
        power = np.maximum(power, peak[:, None] * 10 ** (-_RANGE / 10) + 1e-30)
        bands = _decibels(power)
        steps = _step(bands)
        self.change = _CHANGE * np.log1p(np.sqrt(np.square(steps).mean(1)))
        self._rise = np.tanh(steps.mean(1) / 10)
        self._louder = np.tanh(steps[:, _LOW].mean(1) / 10)
        self._more_hiss = np.tanh((steps[:, _HIGH].mean(1) - steps[:, _MIDDLE].mean(1)) / 10)

        low, high, total = (_decibels(power[:, x].sum(1)) for x in (_LOW, _HIGH, slice(None)))
        self._level = np.maximum(1 - (_nearby(np.max, low, 0.3) - low) / _VOWEL_TO_STOP, -0.15)
        floor = _nearby(np.min, _smoothed(bands, 9))
        excess = _decibels((10 ** ((_smoothed(bands, 3) - floor) / 10)).mean(1))
        depth = _nearby(np.max, total) - total
        # In noise, weak speech is as quiet as a pause, so a low level proves little.
        self._clarity = np.clip((_nearby(np.max, excess) - _MASKED) / (_CLEAR - _MASKED), 0, 1)
        quiet = np.tanh(np.maximum(_QUIET_ABOVE_FLOOR - excess, depth - _QUIET_BELOW_PEAK) / 4)
        self._hiss = np.tanh((high - low) / 10)
        self._quiet = np.where(quiet > 0, quiet * self._clarity / 2, quiet)

    def passage(self, before: Sound | None, after: Sound | None, ticks: slice) -> Curve:
        """For the one to give way to the other at each of these ticks. None is a pause."""
        weights = self._sum(before)[ticks] - self._sum(after)[ticks]
        if before is None or after is None:
            rise = self._rise[ticks] if before is None else -self._rise[ticks]
            return weights + _CHANGE_AT_PAUSE * self.change[ticks] + _RISE_AT_PAUSE * rise
        weights += _CHANGE_OF_LEVEL * (after.sonority - before.sonority) * self._louder[ticks]
        weights += _CHANGE_OF_HISS * (after.hiss - before.hiss) * self._more_hiss[ticks]
        return weights + self.change[ticks]

    def fit(self, sound: Sound, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> Curve:
        """For it, rather than a pause, to last from each of those ticks to each of these."""
        sums = self._sum(sound) - self._sum(None)
        return sums.take(ends, mode="clip") - sums.take(starts, mode="clip")

    def _sum(self, sound: Sound | None) -> Curve:
        """For it to last from the first tick until each."""
        if sound not in self._sums:
            if sound is None:
                fit = _QUIET * self._quiet
            else:
                fit = -_LEVEL * abs(self._level - sound.sonority) * self._clarity
                fit += _HISS * sound.hiss * self._hiss
                fit += _CLOSURE * sound.is_closure * np.maximum(self._quiet, 0)
            self._sums[sound] = fit.cumsum() - fit
        return self._sums[sound]


def band_power(samples: Samples, rate: int, first: int, ticks: int) -> NDArray[np.float32]:
    """(ticks, bands) on the mel scale, with the treble raised as is usual for speech."""
    size = round(_WINDOW_SECONDS * rate)
    hertz = np.fft.rfftfreq(size, 1 / rate)
    centres = np.linspace(0.05, np.log1p(_TOP_HERTZ / 700), _BANDS + 2)
    distances = abs(np.log1p(hertz / 700)[:, None] - centres[1:-1]) / (centres[1] - centres[0])
    emphasis = 0.001 + 4 * np.sin(np.pi / 2 * np.minimum(hertz / _TOP_HERTZ, 1)) ** 2
    filters = np.maximum(1 - distances, 0) * emphasis[:, None]
    windows = sliding_window_view(
        np.pad(samples, (0, size)) if len(samples) < size else samples, size
    )
    starts = np.round(np.arange(first, first + ticks) * TICK * rate).astype(int) - size // 2
    blocks = np.split(
        starts.clip(0, len(windows) - 1), range(_TICKS_AT_ONCE, ticks, _TICKS_AT_ONCE)
    )
    spectra = (np.fft.rfft(_centred(windows[x]) * np.hanning(size)) for x in blocks)
    return np.concatenate([(x.real**2 + x.imag**2) @ filters for x in spectra], dtype=np.float32)


def _centred(windows: Samples) -> Samples:
    centred: Samples = windows - windows.mean(1, keepdims=True)
    return centred


def _decibels(power: NDArray[np.floating]) -> Curve:
    decibels: Curve = 10 * np.log10(power)
    return decibels


def _smoothed(values: Curve, ticks: int) -> Curve:
    """The mean of so many ticks, from half as many before each."""
    padding = [(ticks // 2 + 1, (ticks - 1) // 2)] + [(0, 0)] * (values.ndim - 1)
    sums = np.pad(values, padding, "edge").cumsum(0, dtype=np.float64)
    means: Curve = (sums[ticks:] - sums[:-ticks]) / ticks
    return means


def _step(values: Curve) -> Curve:
    """The mean of the ticks just after each, less that of those just before."""
    means = np.pad(_smoothed(values, _STEP_TICKS), [(_STEP_TICKS, _STEP_TICKS), (0, 0)], "edge")
    half = _STEP_TICKS // 2
    steps: Curve = means[3 * half + 1 :][: len(values)] - means[half:][: len(values)]
    return steps


def _nearby(
    extreme: Callable[..., Curve], values: Curve, seconds: float = CONTEXT_SECONDS
) -> Curve:
    """The largest or least within that time. A block of ticks shares one, to save work."""
    reach, axes = round(seconds / TICK / BLOCK), [(0, 0)] * (values.ndim - 1)
    padded = np.pad(values, [(BLOCK * reach, BLOCK * reach + -len(values) % BLOCK), *axes], "edge")
    blocks = extreme(padded.reshape(-1, BLOCK, *values.shape[1:]), 1)
    return extreme(sliding_window_view(blocks, 2 * reach + 1, 0), -1).repeat(BLOCK, 0)[
        : len(values)
    ]
