"""How loss and gradient through the NumPy API speed up with threads, up to every core."""

from __future__ import annotations

import argparse
import functools

import numpy as np

import alignloss
from batches import SHAPES, make_batch
from results import Results
from timing import best_milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ["asr-chars", "warp-5k", "ocr", "bpe", "long", "rnnt-chars", "rnnt-bpe"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes)
    parser.add_argument("--seconds", type=float, default=0.15, help="spent on each timing")
    options = parser.parse_args()

    most = alignloss.get_num_threads()
    counts = [2**power for power in range((most - 1).bit_length())] + [most]
    results = Results("threads")
    for shape in options.shapes:
        batch = make_batch(SHAPES[shape], "plain")
        step = functools.partial(
            getattr(alignloss, f"{batch.kind}_loss_and_grad"),
            *(batch.logits, batch.targets, batch.input_lengths, batch.target_lengths),
            out=np.empty_like(batch.logits),
        )
        times = []
        for count in counts:
            alignloss.set_num_threads(count)
            times.append(best_milliseconds({"": step}, options.seconds)[""])
        gains = {f"faster_on_{n}": times[0] / x for n, x in zip(counts[1:], times[1:])}
        results.add(shape=shape, ms_on_1=times[0], **gains)


if __name__ == "__main__":
    main()
