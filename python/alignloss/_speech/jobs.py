"""From the three paths that the user gave to the files to read and write."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import NamedTuple

from .formats import format_of
from .transcript import ENDINGS

_RECORDINGS = (
    ".3gp .aac .ac3 .aif .aiff .amr .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 "
    ".mp3 .mp4 .mpeg .mpg .oga .ogg .ogv .opus .sph .ts .wav .webm .wma .wmv .wv"
)


class Job(NamedTuple):
    audio: Path
    transcript: Path
    output: Path

    def check(self) -> None:
        for source in (self.audio, self.transcript):
            if source.is_dir():
                raise ValueError(f"{source} is a folder. Give three files, or three folders")
            if self.output.is_dir() or (self.output.exists() and self.output.samefile(source)):
                raise ValueError(
                    f"the output, {self.output}, must be neither a folder nor an input"
                )


def single_job(audio: Path, transcript: Path, output: Path, form: str | None) -> Job:
    if form and output.suffix.lower() != f".{form}":
        raise ValueError(f"the output, {output}, must end in .{form}")
    format_of(output)
    return Job(audio, transcript, output)


def is_one_manifest(output: Path) -> bool:
    return output.suffix.lower() == ".jsonl" and not output.is_dir()


def folder_jobs(
    audio: Path, transcripts: Path, output: Path, form: str
) -> tuple[list[Job], list[str]]:
    """Also says what is wrong with each recording that gets none."""
    if not transcripts.is_dir() or (output.is_file() and not is_one_manifest(output)):
        raise ValueError(f"{audio} is a folder, so {transcripts} and {output} must be folders too")
    is_among_inputs = output.is_dir() and any(map(output.samefile, (audio, transcripts)))
    recordings, texts = _by_name(audio, _RECORDINGS.split()), _by_name(transcripts, [*ENDINGS])
    if not recordings:
        raise ValueError(f"{audio} has no recording that ends in one of {_RECORDINGS}")
    jobs, faults = [], []
    for name, (recording, *twins) in recordings.items():
        if twins:
            faults.append(f"{recording}: {twins[0].name} has the same name, and so the same output")
        elif name not in texts:
            faults.append(f"{recording}: {transcripts / name}.txt, .lab, .srt or .vtt is missing")
        else:
            text = min(texts[name], key=lambda x: ENDINGS.index(x.suffix.lower()))
            ending = "TextGrid" if form == "textgrid" else form
            job = Job(recording, text, output / f"{name}.{ending}")
            if is_among_inputs and job.output.exists():  # Nobody named it, and it may be no output.
                faults.append(f"{recording}: {job.output} exists, and is kept. Use another folder")
            else:
                jobs.append(job)
    return jobs, faults


def _by_name(folder: Path, endings: list[str]) -> dict[Path, list[Path]]:
    """Hidden files are left out, such as those that macOS puts beside each file."""
    found = collections.defaultdict(list)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.suffix.lower() in endings and not is_hidden and not path.is_dir():
            found[name.with_suffix("")].append(path)
    return found
