"""Writes the tables of docs/benchmarks.md from the figures that the other scripts have kept."""

from __future__ import annotations

import platform
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from batches import LARGE_SHAPES, SMALL_SHAPES
from results import Record, load

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
FUSED, WEIGHTED = "`linear_rnnt_loss`", "`linear_rnnt_loss`, weighted"
# A record's key, or a function of the record.
Column = str | Callable[[Record], Any]


def figure(value: Any) -> str:
    """With no more digits than a shared machine can repeat."""
    if not isinstance(value, float):
        return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    if 0 < value < 0.015:
        return re.sub(r"e-0", "e-", f"{value:.1e}")
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    listed = list(rows)
    sides = [
        "left" if any(isinstance(x, str) and not x.endswith("%") for x in column) else "right"
        for column in zip(*listed)
    ]
    cells = [[figure(x) for x in row] for row in listed]
    return str(tabulate(cells, headers, "pipe", colalign=sides, disable_numparse=True))


def cell(record: Record, column: Column) -> Any:
    return record[column] if isinstance(column, str) else column(record)


def listing(records: Iterable[Record], columns: dict[str, Any]) -> str:
    """A row for each record. `columns` gives a `Column` for each heading."""
    return table(list(columns), ([cell(x, c) for c in columns.values()] for x in records))


def grid(
    corner: str,
    records: Iterable[Record],
    row: Column,
    column: Column,
    value: Column,
    combine: Callable[[list[float]], float] = max,
) -> str:
    """A cell for each pair of a row and a column."""
    cells: dict[str, dict[str, list[float]]] = {}
    for x in records:
        cells.setdefault(cell(x, row), {}).setdefault(cell(x, column), []).append(cell(x, value))
    columns = list(dict.fromkeys(name for own in cells.values() for name in own))
    rows = (
        [k, *(combine(own[x]) if x in own else None for x in columns)] for k, own in cells.items()
    )
    return table([corner, *columns], rows)


def share(key: str) -> Column:
    return lambda record: None if record[key] is None else f"{record[key]:.0%}"


def where(records: list[Record], **wanted: Any) -> list[Record]:
    """A wanted value may be a collection of them."""
    choices = {k: x if isinstance(x, (dict, list)) else [x] for k, x in wanted.items()}
    return [x for x in records if all(x[key] in values for key, values in choices.items())]


def step_tables() -> dict[str, str]:
    steps = load("steps")
    made_up = where(steps, model=["untrained", "sharp"])
    transducers = [x for x in made_up if x["products"] and x["case"] != "long"]
    skipped: dict[str, Any] = {
        "Nodes skipped, forward": share("skipped_forward"),
        "Nodes skipped, backward": share("skipped_backward"),
    }
    memory: dict[str, Column] = {"Rise in memory, MiB": "mib"}

    def name(record: Record) -> str:
        return f"{record['case']}, {record['model']}"

    def error_of_sum(record: Record) -> Any:
        (summed,) = where(made_up, case=record["case"], model=record["model"], step=FUSED)
        return summed["gradient_error"]

    return {
        "whole-steps": listing(
            load("toolkits"),
            {"Model and batch": "model", "Before, ms": "before_ms", "After, ms": "after_ms"}
            | {
                "Times faster": "times_faster",
                "Before, MiB": "before_mib",
                "After, MiB": "after_mib",
            },
        ),
        "toolkit-joiners": listing(
            load("toolkit-joiners"),
            {"Toolkit": "toolkit", "ms": "ms", "Products": "products"}
            | memory
            | {"As a share of the logits": "of_logits"},
        ),
        "parakeet": listing(
            where(steps, case="parakeet"),
            {"Step": "step", "ms": "ms", "Products": "products"} | memory | skipped,
        ),
        "learning": listing(
            load("learning"),
            {"Training steps": "steps", "Loss for each label": "loss"}
            | skipped
            | {"Products": "products", "Times faster": "times_faster"},
        ),
        "joiners": listing(
            where(made_up, model="untrained", step=FUSED),
            {"Joiner": "case", "Sizes": "size", "Logits, MiB": lambda x: x["mib"] / x["of_logits"]},
        ),
        "joiner-times": grid("Milliseconds", transducers, name, "step", "ms"),
        "joiner-memory": grid("MiB", transducers, "case", "step", "mib"),
        "fused": listing(
            where(made_up, step=WEIGHTED),
            {
                "Model": name,
                "Times faster": lambda x: None if x["case"] == "long" else x["times_faster"],
            }
            | {"Products": "products", "Memory, as a share of the logits": "of_logits"}
            | skipped
            | {"Gradient error": error_of_sum},
        ),
        "precision": listing(
            load("precision"),
            {"Products in": "dtype", "Nodes with a gradient": lambda x: f"{x['used']:.1%}"}
            | {"Gradient error": "error", "The same, unfused": "unfused_error"},
        ),
        "precision-training": grid(
            "Loss for each label", load("precision-training"), "step", "steps", "loss"
        ),
        "ctc-steps": listing(
            [x for x in made_up if not x["products"]],
            {"Sizes": "size", "Step": "step", "ms": "ms", "Times faster": "times_faster"}
            | {"Memory, in logits": "of_logits", "Gradient error": "gradient_error"},
        ),
    }


def loss_tables() -> dict[str, str]:
    records = [
        x for x in load("loss-*") if x["instruction_set"] != "baseline" and x["threads"] == 2
    ]
    contests = [x for x in records if x["peer_ms"]]
    large, small = where(contests, shape=LARGE_SHAPES), where(contests, shape=SMALL_SHAPES)
    plain = where(large, batch="plain")
    ctc, rnnt = ([x for x in plain if x["shape"].startswith("rnnt") == y] for y in (False, True))
    errors = [
        {"shape": x["shape"], "side": f"{name}, {x['batch']}", "error": x[key]}
        for x in where(large, batch=["plain", "peaked"])
        for name, key in (("Ours", "ours_error"), ("Best peer", "peer_error"))
        if "after log_softmax" not in x["through"]
    ]
    worst_of_ours = {
        (x["shape"], x["side"]): x["error"]
        for x in sorted(errors, key=lambda x: x["error"] * (1 if "Ours" in x["side"] else -1))
    }
    numpy = where(load("loss-numpy-*"), shape=LARGE_SHAPES)
    usual = where(records, through="NumPy", shape=LARGE_SHAPES)

    def setting(x: Record) -> str:
        is_old = x["instruction_set"] == "baseline"
        return "Without AVX2" if is_old else "Two threads" if x["threads"] == 2 else "One thread"

    copies = [
        x | {"ours_ms": x["copy_ms"], "setting": "A copy"} for x in where(usual, batch="plain")
    ]
    settings = [x | {"setting": setting(x)} for x in where(numpy, batch="plain")]
    return {
        "shapes": table(
            ["Shape", "T", "N", "C", "L or U"],
            ([k, x.frames, x.samples, x.classes, x.labels] for k, x in LARGE_SHAPES.items()),
        ),
        "ctc-gains": grid("Times faster", ctc, "through", "shape", "times_faster"),
        "ctc-times": grid("Our milliseconds", ctc, "through", "shape", "ours_ms"),
        "rnnt": listing(
            rnnt,
            {"Shape": "shape", "Ours, ms": "ours_ms", "torchaudio, ms": "peer_ms"}
            | {"Times faster": "times_faster"},
        ),
        "means": grid(
            "Times faster", large, "through", "batch", "times_faster", statistics.geometric_mean
        ),
        "paddle": listing(
            where(contests, shape="paddleocr", batch="plain"),
            {"Through": "through", "Ours, ms": "ours_ms", "Its own, ms": "peer_ms"}
            | {"Times faster": "times_faster"},
        ),
        "small": table(
            ["Through", "One word, µs", "Times faster, least", "Times faster, mean"],
            (
                [name, 1e3 * own[0]["ours_ms"], min(gains), statistics.geometric_mean(gains)]
                for name in dict.fromkeys(x["through"] for x in small)
                for own in [where(small, through=name)]
                for gains in [[x["times_faster"] for x in own]]
            ),
        ),
        "errors": grid(
            "Shape", errors, "shape", "side", lambda x: worst_of_ours[x["shape"], x["side"]]
        ),
        "numpy-settings": grid("Milliseconds", settings + copies, "shape", "setting", "ours_ms"),
        "numpy-batches": grid("Milliseconds", usual, "shape", "batch", "ours_ms"),
    }


def other_tables() -> dict[str, str]:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = [processor[0], len(processor), load("loss-mxnet-*")[0]["instruction_set"].upper()]
    return {
        "machine": table(
            ["Processor", "Cores", "Instruction set", "System"], [[*machine, platform.system()]]
        ),
        "best-paths": listing(
            load("best-paths"),
            {"Function": "function", "Input": "input", "ms": "ms", "Peer": "peer"}
            | {"Peer, ms": "peer_ms", "Times faster": "times_faster"},
        ),
        "tdt": listing(
            load("tdt"),
            {"Ours, ms": "ms", "transformers, ms": "peer_ms", "Times faster": "times_faster"},
        ),
        "long-inputs": listing(
            load("long-*"),
            {"Case": "case", "Seconds": "seconds", "Whole process, MiB": "mib"}
            | {"Gradient error": "gradient_error"},
        ),
    }


def main() -> None:
    tables = step_tables() | loss_tables() | other_tables()
    marked = r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    text = re.sub(
        marked, lambda x: f"{x[1]}\n{tables.pop(x[2])}\n\n{x[3]}", PAGE.read_text(), flags=re.S
    )
    assert not tables, f"{PAGE} has no place for {list(tables)}"
    PAGE.write_text(text)


if __name__ == "__main__":
    main()
