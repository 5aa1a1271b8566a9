"""Behind `alignloss align` and `alignloss.speech`: when each word of a transcript is spoken."""

from __future__ import annotations

import argparse
from pathlib import Path

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
FORMATS = ("json", "jsonl", "vtt", "srt", "ctm", "textgrid")
ENDINGS_IN_WORDS = ".json, .jsonl, .vtt, .srt, .ctm or .TextGrid"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, help="an audio or video file, or a folder of them")
    parser.add_argument(
        "transcript",
        type=Path,
        help="a text, .srt or .vtt file, or a folder of them that are named like their recordings. "
        "A * on its own stands for speech that the text leaves out",
    )
    parser.add_argument(
        "output",
        type=Path,
        help=f"a {ENDINGS_IN_WORDS} file. For a folder of recordings, a folder or one .jsonl file",
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="the name or folder of a transformers CTC or transducer model (%(default)s)",
    )
    parser.add_argument(
        "--language",
        metavar="CODE",
        help="the recording's language, such as de, for spelling numbers, for choosing a sound "
        "track, and for a model with weights for each language (en with the default model)",
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="where the model runs, such as cpu, cuda:1 or mps (a GPU that can do it, or the CPU)",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", help="the transcript's, such as cp1251 (it is detected)"
    )
    parser.add_argument(
        "--track",
        type=int,
        metavar="NUMBER",
        help="the sound track, from 1 (the one that is tagged with the language, or the default)",
    )
    parser.add_argument(
        "--cues",
        choices=("words", "lines"),
        help="what a subtitle holds (words, unless the transcript has cues of its own)",
    )
    parser.add_argument(
        "--format", choices=FORMATS, type=str.lower, help="that of a folder's outputs (json)"
    )
    parser.add_argument(
        "--picture",
        action="store_true",
        help="draws a CTC model's path in a .png beside the output",
    )
    parser.add_argument(
        "--no-end-wildcards",
        action="store_true",
        help="nothing is said before the transcript's first word or after its last",
    )


def run(options: argparse.Namespace) -> str | int:
    """The exit status, or the message to exit with."""
    try:
        from . import command

        return command.run(options)
    except ImportError as error:
        cause = f"needs {error.name}" if error.name else f"lacks a package ({str(error).strip()})"
        return (
            f"alignloss align {cause}: run `pip install '.[speech]'` in alignloss's source folder"
        )
    except (OSError, ValueError) as error:
        return f"alignloss align: {error}"
