"""What the words after `alignloss run` start."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

from .. import _system

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")
_PYTHONS_LONG_OPTIONS = ("--check-hash-based-pycs", "--version")


class UsageError(Exception):
    pass


def resolve(words: list[str]) -> list[str]:
    """What Python can run goes to this Python, which has alignloss. The rest starts itself."""
    if words in ([], ["-m"], ["-c"]):
        raise UsageError("it needs a script, -m and a module, -c and code, or a program")
    first, path = words[0], Path(words[0])
    if first.startswith("--") and first not in _PYTHONS_LONG_OPTIONS:
        raise UsageError(f"{first} is none of its flags")
    if first.startswith("-") or (path / "__main__.py").is_file():
        return [sys.executable, *words]
    if path.is_file():
        interpreter = _interpreter(path)
        return [*interpreter, *words] if interpreter else [str(path.absolute()), *words[1:]]
    if path.exists() and not path.is_dir():  # A pipe, which can be read only once.
        return [sys.executable, *words]
    if path.suffix in _PYTHON_SUFFIXES and not shutil.which(first):
        raise UsageError(f"{first}: No such file")
    if not shutil.which(first):  # An environment that was not activated is not on the PATH.
        first = shutil.which(first, path=sysconfig.get_path("scripts")) or first
    return [first, *words[1:]]


def _interpreter(file: Path) -> list[str]:
    """A script needs no permission to execute. A binary has no interpreter."""
    with file.open("rb") as stream:
        line = stream.readline(4096)
    if file.suffix in _PYTHON_SUFFIXES or zipfile.is_zipfile(file):
        return [sys.executable]
    if line.startswith(b"#!"):
        named = os.fsdecode(line[2:]).strip().split(maxsplit=1)
        is_python = any(Path(x).name.startswith("python") for x in " ".join(named).split())
        return [sys.executable] if is_python or not named else _system.interpreter_in(named)
    if b"\0" in line or file.suffix.lower() in _system.BATCH_SUFFIXES:
        return []
    return ["bash"] if file.suffix in (".sh", ".bash") else [sys.executable]
