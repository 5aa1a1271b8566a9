import matplotlib
import numpy as np
import pytest

import alignloss
import conformance
from alignloss.plot import plot_alignment, plot_overview

matplotlib.use("agg")
SPEECH = np.load(conformance.FIXTURES / "speech.npz")
ARRAYS = [SPEECH[key] for key in ("logits", "targets", "input_lengths", "target_lengths")]


def test_draws_the_posteriors_the_path_and_its_labels(tmp_path):
    posteriors, alignment = alignloss.ctc_posteriors(*ARRAYS), alignloss.ctc_align(*ARRAYS)
    ax = plot_alignment(
        posteriors, alignment, 1, vocabulary=SPEECH["vocabulary"], frame_seconds=0.02
    )
    ax.figure.savefig(tmp_path / "alignment.png")
    written = "".join(label.get_text() for label in ax.child_axes[0].get_xticklabels())
    assert written.replace("|", " ") == SPEECH["text"][1].upper()
    image, rows = ax.images[0].get_array(), ax.lines[0].get_ydata()
    assert image.shape[1] == len(rows) == SPEECH["input_lengths"][1]
    assert np.mean(image.argmax(0) == rows) > 0.95


def test_draws_some_frames_with_a_wildcard():
    logits, target = SPEECH["logits"][:149, 1:2], [[*SPEECH["targets"][1, :11], 99]]
    posteriors = alignloss.ctc_posteriors(logits, target, wildcard=99)
    alignment = alignloss.ctc_align(logits, target, wildcard=99)
    ax = plot_alignment(
        posteriors, alignment, vocabulary=SPEECH["vocabulary"], frames=slice(28, 99)
    )
    assert "".join(label.get_text() for label in ax.child_axes[0].get_xticklabels()) == "NOT|*"
    assert ax.get_xlim() == (28, 99)
    assert ax.images[0].get_array()[-1, -1] == pytest.approx(1, abs=1e-3)


def test_the_overview_of_an_hour_shows_a_bad_minute_and_a_wildcard():
    path, log_probs = np.tile([0, 1], (1, 90_000)), np.zeros((1, 180_000))
    log_probs[0, 33_000:36_000] = -9
    path[0, :1500] = 7
    alignment = alignloss.Alignment(path, log_probs.sum(1), log_probs, 0)
    ax = plot_overview(alignment, wildcard=7, frame_seconds=0.02)
    confidence, wild = (image.get_array() for image in ax.images)
    assert confidence.shape == (12, 300)
    assert ax.get_yticklabels()[2].get_text() == "0:10:00"
    assert np.argwhere(confidence.filled(1) < 0.5).tolist() == [[2, s] for s in range(60, 120)]
    assert np.argwhere(~wild.mask).tolist() == [[0, second] for second in range(30)]


def test_refuses_what_it_cannot_draw():
    posteriors, alignment = alignloss.ctc_posteriors(*ARRAYS), alignloss.ctc_align(*ARRAYS)
    with pytest.raises(ValueError, match="posteriors has shape"):
        plot_alignment(posteriors, alignment, layout="NTC")
    with pytest.raises(ValueError, match="vocabulary has 2 names for 32 classes"):
        plot_alignment(posteriors, alignment, vocabulary="ab")
    with pytest.raises(ValueError, match="frames is slice"):
        plot_alignment(posteriors, alignment, frames=slice(900, 999))
    impossible = alignloss.ctc_align(*ARRAYS[:2], [1, 1, 1], ARRAYS[3])
    with pytest.raises(ValueError, match="sample 0 has no alignment"):
        plot_alignment(posteriors, impossible)
