"""The examples in the README and docs/. Each framework's tests run those that import it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S):
            yield page.name, block


def programs(first_import):
    """The whole programs, as opposed to fragments, that start by importing that module."""
    found = [
        pytest.param(block, id=page)
        for page, block in blocks("python")
        if block.split()[:2] == ["import", first_import]
    ]
    assert found
    return found


def run(program, folder):
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
