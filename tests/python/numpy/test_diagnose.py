import numpy as np
import pytest

import alignloss
from alignloss import ctc_diagnose


def texts(*args, **kwargs):
    return [str(finding) for finding in ctc_diagnose(*args, **kwargs)]


def zeros(frames=6, samples=1):
    return np.zeros((frames, samples, 4), np.float32)


def test_too_few_frames():
    findings = ctc_diagnose(zeros(23, 4), [[1] * 12, [1] * 12, [2], []], [23, 22, 0, 0])
    assert [finding.sample for finding in findings] == [1, 2]
    assert [str(finding) for finding in findings] == [
        "sample 1 needs 23 frames (12 labels and 11 repeats) but has 22",
        "sample 2 needs 1 frame (1 label and 0 repeats) but has 0",
    ]


def test_the_first_frame_with_nan_or_infinity():
    scores = zeros(samples=3)
    scores[2:5, 0, 3] = scores[5, 2] = np.nan
    scores[1, 1, 0] = np.inf
    arguments = (scores, [[1], [1], [1]], [6, 6, 5])
    infinity = "sample 1 holds +inf in frame 1 (class 0)"
    nan = "sample 0 holds NaN in frame 2 (class 3) and in 2 later frames"
    assert texts(*arguments) == [nan, infinity]
    assert texts(*arguments, from_logits=False) == [infinity]


@pytest.mark.parametrize(
    ("masked", "target", "expected"),
    [
        (np.s_[:, 0, 2], [1, 2], "needs label 2 (position 1), masked with -inf in every frame"),
        (np.s_[3], [1], "has every class masked with -inf in frame 3"),
        (np.s_[4, 0, 0], [], "needs the blank in frame 4, masked there with -inf"),
        (np.s_[:, 0, 0], [1, 1], "needs the blank in frame 4, masked there with -inf"),
        (
            np.s_[:5, 0, 1],
            [1, 2],
            "needs label 1 (position 0) in frame 4, masked there with -inf",
        ),
        (
            np.s_[0, 0, :2],
            [1, 2],
            "needs the blank or label 1 (position 0) in frame 0, masked there with -inf",
        ),
    ],
)
def test_masks(masked, target, expected):
    scores = zeros()
    scores[masked] = -np.inf
    assert texts(scores, [target]) == [f"sample 0 {expected}"]


def test_finite_masks_that_overflow():
    scores = zeros()
    scores[:, 0, 1:3] = np.finfo(np.float32).min
    assert texts(scores, [[1, 2]]) == [
        "sample 0 has a loss too large for float32, "
        "from scores such as -3.4e+38 in frame 0 (class 1)"
    ]


def test_every_bad_label_and_length_at_once():
    targets = np.array([[1, 2, 9], [4, 0, -100], [1.5, 2, 3], [1, 2, 3], [1, 2, 3], [1, 1, 7]])
    assert texts(zeros(samples=6), targets, [6, 6, 0.5, 7, -1, 2], [2, 3, 1, 4, -2, 3]) == [
        "sample 1 has label -100.0 at position 2, but labels cannot be negative (is padding within "
        "its length?); has label 4.0 at position 0, but the 4 classes run from 0 to 3; has label "
        "0.0 at position 1, but that is the blank (is padding within its length?)",
        "sample 2 has input length 0.5, which is not a whole number (relative lengths must be "
        "scaled and rounded); has label 1.5 at position 0, but labels must be whole numbers",
        "sample 3 has input length 7.0, more than the 6 frames in the scores; "
        "has target length 4, more than the 3 labels in its target",
        "sample 4 has the negative input length -1.0; has the negative target length -2",
        "sample 5 has label 7.0 at position 2, but the 4 classes run from 0 to 3; "
        "needs 4 frames (3 labels and 1 repeat) but has 2",
    ]


def test_a_long_list_is_cut():
    (text,) = texts(zeros(100), [[5, 6] * 20])
    assert "label 6 at position 3 and 36 more, but" in text


def test_flat_targets():
    scores = zeros(2, 2)
    assert texts(scores, [1, 3, 3], None, [1, 2]) == [
        "sample 1 needs 3 frames (2 labels and 1 repeat) but has 2"
    ]
    (finding,) = ctc_diagnose(scores, [1, 2, 3], None, [1, 1])
    assert finding.sample is None
    assert str(finding).endswith("sum to 2, but the flat targets hold 3 labels")
    assert [f.sample for f in ctc_diagnose(scores, [1, 2], None, [1, 2])] == [None, 1]


def test_wildcards():
    scores = zeros()
    scores[2] = -np.inf
    assert texts(scores, [[1, 9, 2]], wildcard=9) == []
    assert "label 8 at position 1" in texts(scores, [[1, 8, 9]], wildcard=9)[0]


def test_bad_shapes_and_options_raise():
    for arguments, options, name in [
        (([[1], [2]],), {}, "targets"),
        (([[1]], [6, 6]), {}, "input_lengths"),
        (([[1]],), {"blank": 4}, "blank"),
        (([["a"]],), {}, "targets"),
    ]:
        with pytest.raises(ValueError, match=name):
            ctc_diagnose(zeros(), *arguments, **options)
    assert ctc_diagnose(zeros(samples=0), []) == []


@pytest.mark.parametrize("from_logits", [True, False])
def test_it_finds_just_the_samples_with_no_finite_loss(from_logits):
    random = np.random.default_rng(0)
    scores = random.choice([0.0, -np.inf, np.nan], (300, 6, 4), p=[0.7, 0.29, 0.01])
    arguments = (scores, random.integers(0, 3, (300, 4)), *random.integers(0, [[7], [5]], (2, 300)))
    options = {"blank": -1, "layout": "NTC", "from_logits": from_logits}
    loss = alignloss.ctc_loss(*arguments, **options)
    findings = ctc_diagnose(*arguments, **options)
    assert [finding.sample for finding in findings] == np.flatnonzero(~np.isfinite(loss)).tolist()
    for finding in findings:
        assert "too large" not in str(finding)
        assert "NaN" in str(finding) or loss[finding.sample] == np.inf
