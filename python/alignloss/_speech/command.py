"""Runs the command: loads the model, aligns each recording, and reports."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import transformers
from tqdm import tqdm

from . import DEFAULT_MODEL
from .audio import TooLong, read_audio
from .ctc import CtcModel
from .formats import Result, clock
from .jobs import Job, folder_jobs, single_job
from .language import require_language
from .model import Model
from .timing import Timing, time_words
from .transcript import read_transcript
from .transducer import TransducerModel


def run(options: argparse.Namespace) -> int:
    paths = (options.audio, options.transcript, options.output)
    options.language = options.language or ("en" if options.model == DEFAULT_MODEL else None)
    if not options.audio.is_dir():
        job = single_job(*paths, options.format)
        words = _align(job, load_model(options), options)
        print(f"Wrote {words} words to {job.output}")
        return 0

    jobs, faults = folder_jobs(*paths, options.format or "json")
    model, failed = load_model(options), len(faults)
    for fault in faults:
        _report(f"error: {fault}")
    for job in tqdm(jobs, "Aligning", unit="recording"):
        try:
            _align(job, model, options)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            _report(f"error: {job.audio}: {error}")
            failed += 1
    total = len(jobs) + len(faults)
    print(f"Aligned {total - failed} of {total} recordings, into {options.output}")
    return int(failed > 0)


def load_model(options: argparse.Namespace) -> Model:
    if options.language:
        require_language(options.language)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(options.model)
    architecture = (config.architectures or ["model with no head"])[0]
    if architecture.endswith("ForCTC"):
        return CtcModel(options.model, config, options.language)
    if not architecture.endswith(("ForRNNT", "ForTDT")):
        raise ValueError(f"{options.model} is a {architecture}, and no CTC or transducer model")
    if options.picture:
        raise ValueError(f"--picture draws a CTC model's path, and {options.model} is a transducer")
    return TransducerModel(options.model, config, options.language)


def _align(job: Job, model: Model, options: argparse.Namespace) -> int:
    """Returns the number of spoken words. If it fails, it has written nothing."""
    outputs = [job.output.with_suffix(".png")] * options.picture + [job.output]
    job.check(outputs)
    transcript = read_transcript(job.transcript, options.language)
    try:
        samples = read_audio(job.audio, model.rate, model.most_seconds)
    except TooLong:
        raise ValueError(
            f"{job.audio} is longer than a transducer's limit of {model.most_seconds / 60:.0f} "
            "minutes. Cut it, or use a CTC model"
        ) from None

    job.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=job.output.parent) as folder:
        timing = time_words(model, samples, transcript.words, not options.no_end_wildcards)
        drafts = [Path(folder, output.name) for output in outputs]
        result = Result(job.audio.stem, len(samples) / model.rate, transcript, timing.times)
        result.write(drafts[-1], job.format, options.cues)
        if options.picture and timing.placement.draw:
            timing.placement.draw(drafts[0])
        for draft, output in zip(drafts, outputs):
            draft.replace(output)
    _warn(job.audio, timing, "line" if transcript.format == "txt" else "cue")
    return len(timing.times)


def _warn(audio: Path, timing: Timing, unit: str) -> None:
    for start, end in timing.placement.doubts:
        near = [
            word for word, x in timing.times.items() if x.end > start - 0.2 and x.start < end + 0.2
        ]
        words = [word.said for word in near]
        quote = " ".join(words if len(words) < 10 else [*words[:4], "...", *words[-4:]])
        place = f'from {unit} {near[0].line}, "{quote}"' if near else "where the text has no words"
        times = " to ".join(clock(round(1000 * x))[:-2] for x in (start, end))
        _report(
            f"warning: {audio}: low confidence at {times}, {place}. Check the transcript there, "
            "and put a * where it skips speech."
        )
    if len(timing.unspelled) > max(len(timing.times) / 4, 3):
        _report(
            f"warning: {audio}: the model cannot spell {len(timing.unspelled)} of "
            f"{len(timing.times)} words, such as {timing.unspelled[0].said!r}. Try another --model."
        )


def _report(message: str) -> None:
    tqdm.write(message, sys.stderr)
