"""How far our words' starts and ends lie from TIMIT's labels, and what finding them costs."""

from __future__ import annotations

import argparse
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from alignloss._speech import DEFAULT_MODEL
from alignloss.speech import Aligner
from timit import RATE, Samples, Sentence, read_sentences

Edges = list[tuple[Any, Any]]


def with_background(sentence: Sentence, kind: str, decibels: float, seed: int) -> Sentence:
    """White noise, or two plucked notes every quarter of a second, so far below the speech."""
    random, speech = np.random.default_rng(seed), sentence.samples
    if kind == "noise":
        added = random.normal(size=len(speech))
    else:
        added, times = np.zeros(len(speech)), np.arange(len(speech)) / RATE
        for start in np.arange(-0.5, times[-1], 0.25):
            age = np.maximum(times - start, 0)
            for hertz in 110 * 2 ** (random.integers(0, 36, 2) / 12):
                tone = sum(np.sin(2 * np.pi * hertz * n * age) / n for n in range(1, 7))
                added += np.exp(-5 * age) * tone
    added *= speech.std() / added.std() * 10 ** (-decibels / 20)
    return sentence._replace(samples=(speech + added).astype(np.float32))


def measure(
    name: str, sentences: list[Sentence], network: Any, align: Callable[[Samples, str], Edges]
) -> None:
    """The time outside the network is that of the search and the boundaries."""
    marks: list[float] = []
    errors, began = [], time.process_time()
    with (
        network.register_forward_pre_hook(lambda *_: marks.append(-time.process_time())),
        network.register_forward_hook(lambda *_: marks.append(time.process_time())),
    ):
        for samples, words, edges in sentences:
            errors.append(abs(np.array(align(samples, " ".join(words)), float) - edges))
    seconds, error = time.process_time() - began, 1000 * np.concatenate(errors)
    print(
        f"{name}: {np.nanmean(error):.1f} ms off, {np.mean(error <= 20):.0%} within 20 ms, "
        f"{np.isnan(error[:, 0]).sum()} of {len(error)} words with no time. "
        f"{seconds:.1f} s of CPU time, {seconds - sum(marks):.1f} s of it outside the network"
    )


def measure_ours(sentences: list[Sentence], model: str) -> None:
    aligner = Aligner(model, "en")
    spikes: list[Edges] = []

    def align(samples: Samples, text: str) -> Edges:
        result = aligner.align(samples, text, RATE)
        timing = result._timing
        found = [timing.spikes.get(word) for word in timing.transcript.words]
        spikes.append([(x.start, x.end) if x else (None, None) for x in found])
        return [(word.start, word.end) for word in result.words]

    align(sentences[0].samples, " ".join(sentences[0].words))  # Loads the weights.
    spikes.clear()
    network = aligner._model.network
    measure("alignloss", sentences, getattr(network, "encoder", network), align)
    error = np.array([x for edges in spikes for x in edges], float)
    error -= np.concatenate([sentence.edges for sentence in sentences])
    print(f"The spikes alone: {1000 * np.nanmean(abs(error)):.1f} ms off")


def measure_whisperx(sentences: list[Sentence], model: str) -> None:
    whisperx, ours = map(importlib.import_module, ("whisperx", "alignloss.whisperx"))
    network, metadata = whisperx.load_align_model("en", "cpu", model_name=model)

    def align(samples: Samples, text: str) -> Edges:
        segment = {"start": 0, "end": len(samples) / RATE, "text": text}
        words = whisperx.align([segment], network, metadata, samples, "cpu")["word_segments"]
        return [(word["start"], word["end"]) for word in words]

    measure("whisperX", sentences, network, align)
    ours.install()
    measure("whisperX after install()", sentences, network, align)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timit", type=Path, help="the folder of TIMIT, or of a part of it")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--background", choices=("noise", "music"))
    parser.add_argument("--decibels", type=float, default=10, help="of the speech over that")
    parser.add_argument("--every", type=int, default=1, help="takes one recording in so many")
    parser.add_argument("--whisperx", action="store_true", help="before and after our install()")
    options = parser.parse_args()
    sentences = read_sentences(options.timit)[:: options.every]
    if options.background:
        sentences = [
            with_background(sentence, options.background, options.decibels, options.every * i)
            for i, sentence in enumerate(sentences)
        ]
    (measure_whisperx if options.whisperx else measure_ours)(sentences, options.model)


if __name__ == "__main__":
    main()
