"""Pictures of an alignment. Needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _frameworks
from ._align import Alignment

with _frameworks.required("matplotlib", extra="plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

__all__ = ["plot_alignment", "plot_overview"]

_MOST_WRITTEN_LABELS = 400
_OVERVIEW_COLUMNS = 300
_WILDCARD_COLOUR = "0.72"


def plot_alignment(
    posteriors: ArrayLike,
    alignment: Alignment,
    n: int = 0,
    *,
    layout: str = "TNC",
    vocabulary: Sequence[str] | None = None,
    frame_seconds: float | None = None,
    frames: slice | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws sample `n` of `ctc_posteriors`, with the path of `ctc_align` and its labels on top.

    Only the classes on the path get a row. Past 400 labels they would overlap, and are not written:
    for a long input choose some `frames`, or see `plot_overview`.

    Args:
        vocabulary: Each class's name. By default its number.
        frame_seconds: The length of a frame, to put seconds on the axis.
        frames: The part to draw, as `slice(start, end)`.
        ax: Where to draw. By default a new figure, wider for a longer input.

    Examples:
        >>> import numpy as np, alignloss, alignloss.plot
        >>> logits, targets = np.zeros((40, 1, 4)), [[1, 2, 3]]
        >>> alignment = alignloss.ctc_align(logits, targets)
        >>> posteriors = alignloss.ctc_posteriors(logits, targets)  # (T, N, C)
        >>> ax = alignloss.plot.plot_alignment(posteriors, alignment, vocabulary="-abc")
        >>> [name.get_text() for name in ax.get_yticklabels()]
        ['blank', 'a', 'b', 'c']
    """
    batch = np.asarray(posteriors)
    batch = batch.swapaxes(0, 1) if layout == "TNC" and batch.ndim == 3 else batch
    if layout not in ("TNC", "NTC") or batch.ndim != 3 or batch.shape[:2] != alignment.path.shape:
        raise ValueError(
            f"posteriors has shape {np.shape(posteriors)} in layout {layout!r}, but the alignment "
            f"is of (N, T) = {alignment.path.shape}"
        )
    if vocabulary is not None and len(vocabulary) != batch.shape[2]:
        raise ValueError(f"vocabulary has {len(vocabulary)} names for {batch.shape[2]} classes")
    path = _path(alignment, n)
    shown = range(len(path))[frames or slice(None)]
    if len(shown) == 0 or shown.step != 1:
        raise ValueError(f"frames is {frames}, but must be a run of the {len(path)} frames")
    start, end = shown.start, shown.stop
    spans = [span for span in alignment.spans(n) if span.end > start and span.start < end]
    classes = [alignment.blank, *dict.fromkeys(span.label for span in spans)]
    names = {
        c: "*" if c >= batch.shape[2] else str(c if vocabulary is None else vocabulary[c])
        for c in classes
    }
    row_of = {c: row for row, c in enumerate(classes)}
    # A wildcard has no column. It holds whatever the classes leave.
    occupancy = batch[n, start:end].astype(np.float32)
    occupancy = np.column_stack([occupancy, 1 - occupancy.sum(axis=1)])
    step = frame_seconds or 1
    written = spans if len(spans) <= _MOST_WRITTEN_LABELS else []

    if ax is None:
        size = (min(max(10, 0.1 * len(shown)), 60), min(1.8 + 0.17 * len(classes), 20))
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    image = ax.imshow(
        occupancy[:, np.minimum(classes, batch.shape[2])].T,
        aspect="auto",
        origin="lower",
        interpolation="nearest",
        extent=(start * step, end * step, -0.5, len(classes) - 0.5),
        cmap="Blues",
        vmin=0,
        vmax=1,
    )
    middles = (np.arange(start, end) + 0.5) * step
    rows = [row_of[c] for c in path[start:end]]
    ax.plot(middles, rows, ".", color="tab:orange", markersize=3, label="best path")
    top = ax.secondary_xaxis("top")
    centres = [(max(span.start, start) + min(span.end, end)) / 2 * step for span in written]
    top.set_xticks(centres, [names[span.label] for span in written], fontsize=8, parse_math=False)
    ax.set_yticks(
        range(len(classes)), ["blank", *list(names.values())[1:]], fontsize=8, parse_math=False
    )
    ax.set_xlabel("seconds" if frame_seconds else "frame")
    ax.legend(loc="upper left", fontsize=8)
    ax.figure.colorbar(image, ax=ax, label="occupancy", pad=0.01)
    return ax


def plot_overview(
    alignment: Alignment,
    n: int = 0,
    *,
    wildcard: int | None = None,
    frame_seconds: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the confidence of sample `n` along an input of any length, in rows like lines of text.

    A cell's colour is the path's mean probability in its frames, leaving out those where the path
    and the model agree on the blank. A cell that lies mostly on `wildcard` is grey.

    Examples:
        >>> import numpy as np, alignloss, alignloss.plot
        >>> logits, targets = np.zeros((40, 1, 4)), [[1, 2, 3]]
        >>> alignment = alignloss.ctc_align(logits, targets)
        >>> alignloss.plot.plot_overview(alignment, frame_seconds=0.02).get_xlabel()
        "seconds from the row's start"
    """
    path = _path(alignment, n)
    probability = np.exp(alignment.frame_log_probs[n, : len(path)].astype(np.float64))
    is_wild = path == wildcard
    counts = ~is_wild & ((path != alignment.blank) | (probability < 0.5))

    step = frame_seconds or 1
    # A round length for a row, in seconds or frames, that needs at most 12 of them.
    lengths = [10, 30, 60, 120, 300, 600, 1800] if frame_seconds else [100, 200, 500]
    lengths += [lengths[-1] * factor * 10**power for power in range(9) for factor in (2, 4, 10)]
    row_length = next(length for length in lengths if 12 * length >= len(path) * step)
    columns = int(np.clip(row_length / step / 20, 1, _OVERVIEW_COLUMNS))
    cells = (np.arange(len(path)) * step / row_length * columns).astype(np.int64)
    rows = cells[-1] // columns + 1

    def mean(values: ArrayLike, weights: ArrayLike) -> NDArray[np.float64]:
        total = np.bincount(cells, np.multiply(values, weights), rows * columns)
        with np.errstate(invalid="ignore"):
            return np.reshape(total / np.bincount(cells, weights, rows * columns), (rows, columns))

    if ax is None:
        ax = plt.subplots(figsize=(12, 1.8 + 0.35 * rows), layout="constrained")[1]
    layer: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "vmin": 0, "vmax": 1}
    layer["extent"] = (0, row_length, rows, 0)
    image = ax.imshow(mean(probability, counts), cmap="RdYlBu", **layer)
    if is_wild.any():
        on_wildcard = np.where(mean(is_wild, np.ones(len(path))) > 0.5, 1, np.nan)
        ax.imshow(on_wildcard, cmap=ListedColormap([_WILDCARD_COLOUR]), **layer)
        key = Patch(color=_WILDCARD_COLOUR, label="wildcard")
        ax.legend(handles=[key], loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    ax.hlines(range(rows + 1), 0, row_length, color="white", linewidth=4)
    starts = [row * row_length for row in range(rows)]
    names = [str(timedelta(seconds=start)) if frame_seconds else f"{start:,}" for start in starts]
    ax.set_yticks(np.arange(rows) + 0.5, names)
    ax.set_xlabel(f"{'seconds' if frame_seconds else 'frames'} from the row's start")
    ax.figure.colorbar(image, ax=ax, label="confidence", pad=0.01)
    return ax


def _path(alignment: Alignment, n: int) -> NDArray[np.int64]:
    path: NDArray[np.int64] = alignment.path[n][alignment.path[n] >= 0]
    if len(path) == 0:
        raise ValueError(f"sample {n} has no alignment to draw")
    return path
