"""Joins TIMIT's sentences into one recording, and plants errors in its transcript."""

from __future__ import annotations

import argparse
import collections
import functools
from pathlib import Path

import numpy as np

from alignloss._speech import DEFAULT_MODEL
from alignloss.speech import Aligner, Result
from timit import RATE, Sentence, read_sentences

THRESHOLD = 0.7
FAULTS = ("left out", "not spoken", "replaced", "middle left out", "wrong words")
# Nobody says these.
STRANGERS = (Path(__file__).parents[1] / "tests/fixtures/librivox/transcripts.tsv").read_text()

Row = tuple[str, str, int]  # A line's text, its fault, and its sentence.


def sloppy(sentences: list[Sentence], seed: int) -> list[Row]:
    """A quarter of the sentences get a fault."""
    random = np.random.default_rng(seed)
    strangers = [line.split()[1:] for line in STRANGERS.splitlines()]
    rows: list[Row] = []
    for i, (_, words, _) in enumerate(sentences):
        fault = str(random.choice(FAULTS)) if random.random() < 0.25 else "right"
        stranger = strangers[random.integers(len(strangers))][: random.integers(3, 20)]
        if fault in ("not spoken", "replaced"):
            rows.append((" ".join(stranger), "not spoken", i))
        if fault == "middle left out" and len(words) >= 7:
            rows.append((" ".join(words[:2] + words[-2:]), fault, i))
        elif fault == "wrong words" and len(words) >= 7:
            rows.append((" ".join(words[:2] + stranger[:3] + words[5:]), fault, i))
        elif fault not in ("left out", "replaced"):
            rows.append((" ".join(words), "right", i))
    return rows


def times_of(result: Result, line: int) -> np.ndarray:
    return np.array([(word.start, word.end) for word in result.lines[line].words], float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timit", type=Path, help="the folder of TIMIT, or of a part of it")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sentences", type=int, default=80)
    parser.add_argument("--transcripts", type=int, default=10)
    options = parser.parse_args()
    sentences = read_sentences(options.timit)[: options.sentences]
    samples = np.concatenate([sentence.samples for sentence in sentences])
    starts = np.cumsum([0, *(len(sentence.samples) / RATE for sentence in sentences)])

    aligner = Aligner(options.model, "en")
    model = aligner._model
    every_label = set(range(model.speller.classes)) - {model.blank}
    hear = functools.cache(functools.partial(model.hear, samples, every_label))
    vars(model)["hear"] = lambda *_: hear()  # It listens once, for all the transcripts.
    clean = aligner.align(samples, "\n".join(" ".join(x.words) for x in sentences), RATE)
    errors = [times_of(clean, i) - starts[i] - x.edges for i, x in enumerate(sentences)]
    print(f"The clean text: {1000 * abs(np.concatenate(errors)).mean():.1f} ms off")

    confidences, moves, gaps = collections.defaultdict(list), [], []
    for seed in range(options.transcripts):
        rows = sloppy(sentences, seed)
        result = aligner.align(samples, "\n".join(text for text, *_ in rows), RATE)
        for line, (_, fault, i) in enumerate(rows):
            confidences[fault].append(result.lines[line].confidence)
            if fault == "right":
                moves += abs(times_of(result, line) - times_of(clean, i)).max(1).tolist()
        for i in set(range(len(sentences))) - {i for _, fault, i in rows if fault != "not spoken"}:
            middle = (starts[i] + starts[i + 1]) / 2
            gaps.append(any(start < middle < end for start, end in result.gaps))
    moved = np.count_nonzero(~(np.array(moves) <= 0.02))
    print(f"{moved} of {len(moves)} right words moved by over 20 ms, at most {np.max(moves):.3f} s")
    print(f"{sum(gaps)} of {len(gaps)} sentences that were left out lie in a gap")
    for fault, found in confidences.items():
        values = [x for x in found if x is not None]
        print(
            f"{fault}: {len(found)} lines, {len(found) - len(values)} with no times, "
            f"{sum(x < THRESHOLD for x in values)} below {THRESHOLD}. The confidences run from "
            f"{min(values, default=None)} to {max(values, default=None)}"
        )


if __name__ == "__main__":
    main()
