"""`alignloss align`: the time of each word of a transcript in a recording."""

from __future__ import annotations

import argparse
from pathlib import Path

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
FORMATS = ("json", "vtt", "srt", "ctm", "textgrid")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, help="an audio or video file, or a folder of them")
    parser.add_argument(
        "transcript",
        type=Path,
        help="a text, .srt or .vtt file, or a folder of them that are named like their recordings. "
        "A * on its own stands for speech that the text leaves out",
    )
    parser.add_argument(
        "output", type=Path, help="a .json, .vtt, .srt, .ctm or .TextGrid file, or a folder"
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
        help="the recording's language, such as de, for spelling numbers and for a model with "
        "weights for each language (en with the default model)",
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
