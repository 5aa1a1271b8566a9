"""Runs the command: aligns each recording, writes the results, and reports."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import transformers
from tqdm import tqdm

from .aligner import Aligner
from .formats import draft_of
from .jobs import Job, folder_jobs, is_one_manifest, single_job
from .result import Result
from .transducer import TransducerModel


def run(options: argparse.Namespace) -> int:
    paths = (options.audio, options.transcript, options.output)
    if not options.audio.is_dir():
        job = single_job(*paths, options.format)
        result = _align(job, load_aligner(options), options)
        print(f"Wrote {sum(word.start is not None for word in result.words)} words to {job.output}")
        return 0

    jobs, faults = folder_jobs(*paths, options.format or "json")
    if not is_one_manifest(options.output):
        aligner = load_aligner(options)
        failed = _do_each(jobs, faults, lambda job: _align(job, aligner, options))
    elif options.picture or options.format not in (None, "jsonl"):
        raise ValueError(f"{options.output} is one manifest, with no --picture or other --format")
    else:
        failed = _write_manifest(jobs, faults, load_aligner(options), options)
    total = len(jobs) + len(faults)
    print(f"Aligned {total - failed} of {total} recordings, into {options.output}")
    return int(failed > 0)


def load_aligner(options: argparse.Namespace) -> Aligner:
    transformers.logging.set_verbosity_error()
    aligner = Aligner(options.model, options.language, options.device)
    if options.picture and isinstance(aligner._model, TransducerModel):
        raise ValueError(f"--picture draws a CTC model's path, and {options.model} is a transducer")
    return aligner


def _do_each(jobs: list[Job], faults: list[str], work: Callable[[Job], object]) -> int:
    """Returns how many recordings failed."""
    failed = len(faults)
    for fault in faults:
        _report(f"error: {fault}")
    for job in tqdm(jobs, "Aligning", unit="recording"):
        try:
            work(job)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            _report(f"error: {job.audio}: {error}")
            failed += 1
    return failed


def _write_manifest(
    jobs: list[Job], faults: list[str], aligner: Aligner, options: argparse.Namespace
) -> int:
    with draft_of(options.output) as draft, draft.open("w", newline="") as manifest:

        def add(job: Job) -> None:
            result = _result(job, aligner, options)
            manifest.write(result._document(None, job.output).manifest())
            _warn(job, result)

        failed = _do_each(jobs, faults, add)
        if failed == len(jobs) + len(faults):
            raise ValueError(f"no recording could be aligned, so {options.output} is not written")
    return failed


def _align(job: Job, aligner: Aligner, options: argparse.Namespace) -> Result:
    """If it fails, it has written nothing."""
    job.check()
    with contextlib.ExitStack() as stack:
        picture = draft = None
        if options.picture:
            from .picture import path_beside

            picture = path_beside(job.output)
            draft = stack.enter_context(draft_of(picture))
        result = _result(job, aligner, options, draft)
        result.write(job.output, cues=options.cues)
    if picture and picture != job.output.with_suffix(".png"):
        _report(f"{job.output.with_suffix('.png')} is kept, and the picture is in {picture}")
    _warn(job, result)
    return result


def _result(
    job: Job, aligner: Aligner, options: argparse.Namespace, picture: Path | None = None
) -> Result:
    return aligner.align(
        job.audio,
        job.transcript,
        encoding=options.encoding,
        track=options.track,
        end_wildcards=not options.no_end_wildcards,
        picture=picture,
    )


def _warn(job: Job, result: Result) -> None:
    for warning in result.warnings:
        _report(f"warning: {job.audio}: {warning}")


def _report(message: str) -> None:
    tqdm.write(message, sys.stderr)
