"""Draws speed.png and error.png from the results of run.py, for plain batches on two threads."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from batches import LARGE_SHAPES
from results import Record, load

# The contest that stands for each peer, and its name in the legend.
PEERS = {
    "MXNet": "MXNet",
    "PyTorch": "PyTorch",
    "tf.function": "TensorFlow",
    "JAX": "Optax",
    "MindSpore, CTCLoss": "MindSpore",
    "torchaudio": "torchaudio",
}


def contests() -> list[Record]:
    return [
        x
        for x in load("loss-*-2")
        if x["batch"] == "plain" and x["through"] in PEERS and x["shape"] in LARGE_SHAPES
    ]


def bars(records: list[Record], height: Callable[[Record], float], label: str | None) -> Axes:
    ax = plt.subplots(figsize=(11, 3.8), layout="constrained")[1]
    width = 0.17
    for index, peer in enumerate(PEERS):
        own = [record for record in records if record["through"] == peer]
        offset = 0 if peer == "torchaudio" else (index - 2) * width
        places = [list(LARGE_SHAPES).index(record["shape"]) + offset for record in own]
        drawn = ax.bar(places, list(map(height, own)), width, label=PEERS[peer], color=f"C{index}")
        if label:
            ax.bar_label(drawn, fmt=label, fontsize=6)
    ax.set_yscale("log")
    ax.set_xticks(range(len(LARGE_SHAPES)), list(LARGE_SHAPES))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def save(ax: Axes, path: Path) -> None:
    ax.figure.legend(
        loc="outside lower center", ncols=len(PEERS) + 1, frameon=False, markerscale=0.4
    )
    plt.savefig(path, dpi=110)
    print(f"Drew {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    options = parser.parse_args()
    records = contests()

    ax = bars(records, lambda record: record["times_faster"], "{:.0f}")
    ax.set(ylabel="times faster", ylim=(1, None))
    ax.set_title("Loss and gradient on two CPU threads: alignloss's drop-in against the original")
    save(ax, options.pictures / "speed.png")

    ax = bars(records, lambda record: record["peer_error"], None)
    ours = {
        shape: max((r["ours_error"] for r in records if r["shape"] == shape), default=math.nan)
        for shape in LARGE_SHAPES
    }
    ax.plot(
        range(len(LARGE_SHAPES)),
        list(ours.values()),
        "k_",
        markersize=45,
        markeredgewidth=3,
        label="alignloss",
    )
    ax.set(ylabel="largest gradient error", ylim=(3e-8, None))
    ax.set_title("float32 against float64, on random logits (lower is better)")
    save(ax, options.pictures / "error.png")


if __name__ == "__main__":
    main()
