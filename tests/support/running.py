"""Starts `alignloss run`, and reads what it said."""

import contextlib
import os
import subprocess
import sys
import tempfile
from unittest import mock

from alignloss import _report

COMMAND = [sys.executable, "-m", "alignloss", "run"]
NOTHING = "alignloss: nothing was served in this run, as "


def environment(**variables):
    return os.environ | {"OMP_NUM_THREADS": "1"} | variables


def run(folder, *arguments, input=None, **variables):
    options = {"input": input, "capture_output": True, "text": True}
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=folder, env=environment(**variables), **options
    )


@contextlib.contextmanager
def as_under_run(*flags):
    """Gives the list of lines that this process says meanwhile, which saves starting another."""
    lines = []
    if deferred := sys.modules.get("alignloss.torch._fused.deferred"):  # Left by earlier tests.
        deferred.take_outcome(of_head=True), deferred.take_outcome(of_head=False)
    _report.say.cache_clear()
    _report._note.cache_clear()
    with tempfile.TemporaryDirectory() as folder:
        state = {"IS_ON": True, "FOLDERS": (folder,), "FLAGS": set(flags), "write": lines.append}
        with mock.patch.multiple(_report, **state):
            yield lines
    _report._note.cache_clear()


def lines_of(result):
    assert "alignloss:" not in result.stdout
    lines = result.stderr.splitlines()
    return [x.removeprefix("alignloss: ") for x in lines if x.startswith("alignloss: ")]
