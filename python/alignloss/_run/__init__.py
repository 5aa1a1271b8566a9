"""`alignloss run`: any program, with each toolkit that its Python processes import served.

- command.py decides what the words after `run` start.
- supervisor.py waits for that program, and passes on its signals and its exit status. Windows has
  no such signals, and ../_system.py does the waiting there.
- start_up/ goes on the program's PYTHONPATH, and installs our front ends in each process.
- ../_report.py lets those processes say what happened, once among them all.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from .. import _report, _system
from . import command

_FLAGS = {
    "strict": "makes it an error if a layer that would gain is not fused, or nothing is served",
    "quiet": "prints nothing",
    "k2": "answers `import k2` with our stand-in, which has what icefall's training needs",
}
_START_UP = Path(__file__).with_name("start_up")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--strict] [--quiet] [--k2] COMMAND [ARGUMENT...]"
    parser.epilog = "COMMAND is a script, -m MODULE, -c CODE, or any program on the PATH."
    for flag, purpose in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=purpose)


def run(parser: argparse.ArgumentParser, words: list[str]) -> NoReturn:
    """Only the flags before the command are ours to parse."""
    ours = {"-h", "--help", *(f"--{flag}" for flag in _FLAGS)}
    count = next((i for i, word in enumerate(words) if word not in ours), len(words))
    options = parser.parse_args(words[:count])
    try:
        arguments = command.resolve(words[count + (words[count : count + 1] == ["--"]) :])
    except command.UsageError as error:
        parser.error(str(error))
    except OSError as error:
        _cannot_start(error.filename, error)

    # A run inside another keeps the outer one's flags, and leaves the last word to it.
    flags = _report.FLAGS | {flag for flag in _FLAGS if getattr(options, flag)}
    if _report.is_later_rank() and not _report.IS_ON:  # Each rank has a run of its own.
        flags |= {_report.FOLLOWER}
    environment = os.environ | {
        "PYTHONPATH": _python_path(),
        _report.FLAGS_VARIABLE: ",".join(sorted(flags)),
    }
    with tempfile.TemporaryDirectory(prefix="alignloss-run-", ignore_cleanup_errors=True) as folder:
        environment[_report.FOLDERS_VARIABLE] = os.pathsep.join([*_report.FOLDERS, folder])
        (first_note := Path(folder, "opened")).touch()
        try:
            status = _system.run_program(arguments, environment, folder)
        except OSError as error:
            _cannot_start(arguments[0], error)
        notes = _report.read_notes(folder) if first_note.exists() else None
    if notes is None:  # A run of weeks can outlive its temporary files, and must not fail for it.
        _system.end_with(status)

    has_failed = options.strict and ("lost" in notes or "served" not in notes)
    if has_failed or not (_report.IS_ON or flags & {"quiet", _report.FOLLOWER}):
        for line in _last_words(notes, status, options.strict):
            _report.write(line)
    _system.end_with(status or int(has_failed))


def _cannot_start(program: str, error: OSError) -> NoReturn:
    _report.write(f"cannot start {program}: {error.strerror}")
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.


def _python_path() -> str:
    given = os.environ.get("PYTHONPATH")
    entries = given.split(os.pathsep) if given else []
    # Two start-up folders, of this installation or another, would each run the other's file.
    others = (x for x in entries if Path(x).parts[-3:] != _START_UP.parts[-3:])
    return os.pathsep.join([str(_START_UP), *others])


def _last_words(notes: dict[str, list[str]], status: int, is_strict: bool) -> list[str]:
    untrained = (x for x in notes.get("served", []) if x not in notes.get("trained", []))
    lines = [f"took over {x}. It was never asked for a gradient." for x in untrained]
    if "served" not in notes:
        error = "error: " * is_strict
        lines.append(f"{error}nothing was served in this run, as {_why_nothing(notes)}.")
    if "lost" in notes and is_strict and not status:
        lines.append(f"error: --strict fails this run: {notes['lost'][0]}")
    if "wanted k2" in notes and status:
        lines.append(
            f"{notes['wanted k2'][0]} could not import k2. If that is why the program failed, "
            "start it with `alignloss run --k2`, which supplies what training needs."
        )
    return lines


def _why_nothing(notes: dict[str, list[str]]) -> str:
    if "without alignloss" in notes:
        return f"alignloss is not installed for {' or '.join(notes['without alignloss'])}"
    if "installed" in notes:
        return "the program called no loss that we take over. docs/toolkits.md lists those"
    if "started" in notes:
        return "the program imported neither PyTorch, Paddle nor MXNet"
    return (
        "no Python process ran our start-up file. That needs Python 3.10 or later, without -E, -I "
        "or -S, and a script that sets PYTHONPATH must keep what it held in front"
    )
