"""What a program that `alignloss run` started says of us. Anywhere else this does nothing.

The processes of a run share a folder of notes. Whoever first creates a note says it, so many ranks
say a thing once, and the command reads them all for its last words.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import zlib
from pathlib import Path

FLAGS_VARIABLE, FOLDERS_VARIABLE = "ALIGNLOSS_RUN_FLAGS", "ALIGNLOSS_RUN_FOLDERS"
FLAGS = frozenset(filter(None, os.environ.get(FLAGS_VARIABLE, "").split(",")))
# One for each run that this process is inside, the outermost first.
FOLDERS = tuple(filter(None, os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep)))
IS_ON = bool(FOLDERS)
FOLLOWER = "follower"  # The flag of a run that is itself one of many ranks, and not the first.
NO_FUSING = "Its layer is not fused, as only PyTorch's can be."

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


class StrictError(RuntimeError):
    """A gain is lost under `alignloss run --strict`."""


def took_over(
    loss: str, device: str, detail: str = "", *, is_training: bool = True, is_lost: bool = False
) -> None:
    """At each call of a loss that we compute in another's place.

    A call without a gradient is only noted, as a trainer may first validate, and that does not
    show whether training is fused.
    """
    if not IS_ON:
        return
    subject = f"{loss} on {device}"
    _note("served", subject)
    if is_training:
        _note("trained", subject)
        (lost if is_lost else say)(f"took over {subject}. {detail}".strip())


def lost(message: str) -> None:
    """For a gain that the user could have had."""
    if not IS_ON:
        return
    if "strict" in FLAGS:
        _note("lost", message)  # The program may catch the error.
        raise StrictError(f"alignloss: {message} That is an error under --strict.")
    say(message)


@functools.cache
def say(message: str) -> None:
    if FOLLOWER not in FLAGS and is_first_to_say(message):
        write(message)


def is_first_to_say(subject: str) -> bool:
    return "quiet" not in FLAGS and _note("said", subject)


def write(message: str) -> None:
    """The program may have pointed `sys.stderr` at its own output, or closed it."""
    if sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):
            sys.__stderr__.write(f"alignloss: {message}\n")
            sys.__stderr__.flush()


def is_later_rank() -> bool:
    ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(x) for x in ranks if x.isdecimal()), 0) > 0


def read_notes(folder: str) -> dict[str, list[str]]:
    notes = collections.defaultdict(list)
    for file in Path(folder).glob("*"):
        notes[file.stem].append(os.fsdecode(file.read_bytes()))
    return {kind: sorted(texts) for kind, texts in notes.items()}


@functools.cache
def _note(kind: str, text: str) -> bool:
    """Whether no other process has noted it. _run/start_up writes its notes the same way."""
    content, is_new = os.fsencode(text), []
    for folder in FOLDERS:
        try:
            with Path(folder, f"{kind}.{zlib.crc32(content)}").open("xb") as file:
                file.write(content)
            is_new.append(True)
        except FileExistsError:
            is_new.append(False)
        except OSError:  # A job on another machine has our variables, but not our folder.
            is_new.append(not is_later_rank())
    return all(is_new)
