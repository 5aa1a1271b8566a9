"""Sounds whose edges are known, and the scores that a CTC model would give them."""

import numpy as np

RATE, FRAME = 16_000, 0.02
VOCABULARY = "-|abcdefghijklmnopqrstuvwxyz"


def sound(letter, seconds, rate, random):
    """A vowel buzzes, a nasal hums, a stop is a silence and a click, and the rest hiss."""
    times = np.arange(round(seconds * rate)) / rate
    if letter in "aeiou":
        return sum(np.sin(2 * np.pi * 120 * n * times) / n for n in range(1, 25)) / 5
    if letter in "mnlrwy":
        return np.sin(2 * np.pi * 240 * times) / 20
    noise = np.diff(random.normal(0, 0.02, len(times) + 1))
    return noise * (times > seconds - 0.02) if letter in "ptkbdg" else noise


def spoken(text, seed=0, rate=RATE, lag=0.05):
    """The samples, the scores, and each word's edges. A comma or a line's end is a pause."""
    random = np.random.default_rng(seed)
    parts, spikes, edges, now = [np.zeros(round(0.4 * rate))], [], [], 0.4
    for word in text.replace("\n", ", ").split():
        start = now
        for letter in word.strip(","):
            is_after_pause = now == start and not parts[-1].any()
            parts.append(sound(letter, random.uniform(0.09, 0.14), rate, random))
            if is_after_pause:  # A stop's silence is then part of the pause.
                parts[-1] = np.trim_zeros(parts[-1], "f")
                parts[-1] = np.resize(parts[-1], max(len(parts[-1]), round(0.06 * rate)))
            spikes.append((now + lag + random.uniform(-0.02, 0.02), letter))
            now += len(parts[-1]) / rate
        edges.append((start, now))
        spikes.append((spikes[-1][0] + FRAME, "|"))
        if word.endswith(","):
            parts.append(np.zeros(round(random.uniform(0.2, 0.5) * rate)))
            now += len(parts[-1]) / rate
    samples = np.concatenate([*parts, np.zeros(round(0.6 * rate))])
    samples += random.normal(0, 1e-4, len(samples))
    logits = np.zeros((int(len(samples) / rate / FRAME), len(VOCABULARY)), np.float32)
    logits[:, 0] = 12
    for time, letter in spikes:
        logits[int(time / FRAME)] = 12 * (np.array([*VOCABULARY]) == letter)
    return samples.astype(np.float32), logits, np.array(edges)


def random_lines(count, seed=0):
    random = np.random.default_rng(seed)

    def word():
        syllables = range(random.integers(1, 4))
        return "".join(random.choice([*"mnstkfl"]) + random.choice([*"aiou"]) for _ in syllables)

    return [" ".join(word() for _ in range(random.integers(3, 9))) for _ in range(count)]


def edges_of(words):
    return np.array([(word.start, word.end) for word in words], float)
