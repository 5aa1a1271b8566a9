"""Times loss and gradient beside each installed peer, and checks both against float64."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import pkgutil
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import alignloss
import peers
from alignloss import _binding, reference
from batches import (
    HALF_TYPES,
    LARGE_SHAPES,
    SHAPES,
    SMALL_SHAPES,
    VARIANTS,
    Batch,
    Contest,
    make_batch,
)
from results import Results
from timing import best_milliseconds

SMALL_SHARE = 0.2  # Of `--seconds`. That is still hundreds of calls on a small shape.


def copy_milliseconds(batch: Batch, threads: int, seconds: float) -> float:
    """Into memory already touched, on one thread or on `threads`, whichever is quicker."""
    source = batch.logits.ravel()
    copy = source.copy()
    parts = np.array_split(copy, threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        steps = {
            "alone": lambda: np.copyto(copy, source),
            "together": lambda: list(pool.map(np.copyto, *parts)),
        }
        return min(best_milliseconds(steps, seconds / 4).values())


def measure(contest: Contest, exact: tuple[Any, Any], seconds: float) -> dict[str, Any]:
    sides = {"ours": contest.ours} | ({"peer": contest.peer} if contest.peer else {})
    record: dict[str, Any] = {"ours_error": None, "peer_error": None}
    if contest.weights is not None:
        exact = exact[0] @ contest.weights, exact[1] * contest.weights[:, None]
    for side, step in sides.items():
        loss, gradient = contest.to_numpy(*step())
        record[f"{side}_error"] = float(np.abs(gradient.astype(float) - exact[1]).max())
        # The peer's looser limit only shows that it was given the same problem.
        limits = (1e-6, 2e-5) if side == "ours" else (1e-3, 1e-2)
        expected = exact[0]
        if side == "ours" and contest.our_exact_loss is not None:
            expected = contest.our_exact_loss
        np.testing.assert_allclose(loss, expected, *limits, err_msg=f"{contest.name}: {side}")
    rounding = 2**-9 if gradient.itemsize == 2 else 0
    assert record["ours_error"] <= 2e-5 + rounding, record
    times = best_milliseconds(sides, seconds)
    gain = times["peer"] / times["ours"] if contest.peer else None
    return {"ours_ms": times["ours"], "peer_ms": times.get("peer"), "times_faster": gain} | record


def run_peer(name: str, options: argparse.Namespace) -> None:
    module = importlib.import_module(f"peers.{name}")
    setting = {"instruction_set": _binding.instruction_set(), "threads": options.threads}
    results = Results(f"loss-{name}-{setting['instruction_set']}-{options.threads}")
    ratios = defaultdict(list)
    for variant in options.batches:
        if variant in HALF_TYPES and name != "numpy":
            continue  # Most peers refuse them.
        for shape in options.shapes:
            is_small = shape in SMALL_SHAPES
            if is_small and variant != "plain":
                continue
            seconds = options.seconds * (SMALL_SHARE if is_small else 1)
            batch = make_batch(SHAPES[shape], variant)
            contests = module.contests(batch, options.threads)
            if not contests:
                continue
            function = getattr(reference, f"{batch.kind}_loss_and_grad")
            exact = function(batch.logits, batch.targets, batch.input_lengths, batch.target_lengths)
            shared = setting | {"copy_ms": copy_milliseconds(batch, options.threads, seconds)}
            for contest in contests:
                record = measure(contest, exact, seconds)
                results.add(shape=shape, batch=variant, **record, **shared, through=contest.name)
                if contest.peer:
                    group = "small" if is_small else variant
                    ratios[f"{contest.name}, {batch.kind}, {group}"].append(record["times_faster"])
    print()
    for group, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"- {group}: least {min(values):.2f}x, geometric mean {mean:.2f}x")


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(peers.__path__)]
    installed = [name for name in known if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=known, default=installed)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=[*LARGE_SHAPES, *SMALL_SHAPES]
    )
    parser.add_argument(
        "--small",
        dest="shapes",
        action="store_const",
        const=list(SMALL_SHAPES),
        help="only the small shapes",
    )
    parser.add_argument("--batches", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each side")
    options = parser.parse_args()

    threads = str(options.threads)
    if len(options.peers) == 1 and os.environ.get("OMP_NUM_THREADS") == threads:
        alignloss.set_num_threads(options.threads)
        return run_peer(options.peers[0], options)
    # A process each: frameworks read their thread count at start-up, and their idle threads spin.
    for name in options.peers:
        command = [sys.executable, *sys.argv, "--peers", name]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": threads}, check=True)


if __name__ == "__main__":
    main()
