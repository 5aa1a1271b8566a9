"""Prints each figure as it is measured, and keeps it in build/benchmarks for report.py."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "build/benchmarks"
Record = dict[str, Any]


class Results:
    """A run that is cut off has still printed and kept all that it measured."""

    def __init__(self, name: str) -> None:
        FOLDER.mkdir(parents=True, exist_ok=True)
        self._path = FOLDER / f"{name}.json"
        self.records: list[Record] = []

    def add(self, **record: Any) -> None:
        if not self.records or list(self.records[-1]) != list(record):
            print()
            _print_row(name.replace("_", " ") for name in record)
        _print_row(record.values())
        self.records.append(record)
        self._path.write_text(json.dumps(self.records, indent=1))


def load(pattern: str) -> list[Record]:
    paths = sorted(FOLDER.glob(f"{pattern}.json"))
    if not paths:
        raise FileNotFoundError(f"{FOLDER} has no {pattern}.json: run `make bench-docs`")
    return [record for path in paths for record in json.loads(path.read_text())]


def _print_row(cells: Iterable[object]) -> None:
    texts = (f"{x:.4g}" if isinstance(x, float) else "" if x is None else str(x) for x in cells)
    print(" | ".join(text.ljust(10) for text in texts), flush=True)
