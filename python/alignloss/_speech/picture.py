"""The picture of a CTC model's path through a recording."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .. import Alignment, ctc_posteriors
from ..plot import plot_alignment, plot_overview
from .search import BLANK, FIRST_LABEL

_CLOSE_UP_FRAMES = 200
_MAKER = "alignloss align"


def path_beside(output: Path) -> Path:
    """The user does not name the picture, so it may replace only an earlier one of ours."""
    numbered = (output.with_suffix(f".{i}.png") for i in itertools.count(2))
    return next(filter(_is_free, itertools.chain([output.with_suffix(".png")], numbered)))


def _is_free(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not path.is_symlink() and not path.exists()
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_MAKER}".encode() in file.read(256)


def draw(
    path: Path,
    log_probs: NDArray[np.float32],
    alignment: Alignment,
    names: list[str],
    step: float,
    focus: float,
) -> None:
    """A short recording in full. A long one as an overview, over a close-up at `focus` seconds."""
    (frames, wildcard), start = log_probs.shape, 0
    is_long = frames > 2 * _CLOSE_UP_FRAMES
    figure = Figure((15, 9 if is_long else 5), layout="constrained")
    axes = figure.subplots(1 + is_long, squeeze=False)[:, 0]
    if is_long:
        is_wild = (alignment.path != BLANK) & (alignment.path < FIRST_LABEL)
        wild = np.where(is_wild, wildcard, alignment.path)
        overview = dataclasses.replace(alignment, path=wild)
        plot_overview(overview, wildcard=wildcard, frame_seconds=step, ax=axes[0])
        start = int(np.clip(focus / step - 50, 0, frames - _CLOSE_UP_FRAMES))
    part = slice(start, start + _CLOSE_UP_FRAMES if is_long else frames)
    shown = [x.label for x in alignment.spans(0) if x.end > part.start and x.start < part.stop]
    posteriors = np.zeros_like(log_probs)[:, None]
    posteriors[part] = ctc_posteriors(log_probs[part, None], [shown], from_logits=False)
    plot_alignment(
        posteriors, alignment, vocabulary=names, frame_seconds=step, frames=part, ax=axes[-1]
    )
    figure.savefig(path, dpi=110, metadata={"Software": _MAKER})
