"""`python -m alignloss run`: a script or a module, with each toolkit that it imports served."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn


def run(arguments: list[str]) -> NoReturn:
    """Becomes that program. Its workers inherit the path, and so run the same start-up file."""
    start_up = Path(__file__).with_name("start_up")
    path = os.pathsep.join(filter(None, [str(start_up), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {"PYTHONPATH": path})
