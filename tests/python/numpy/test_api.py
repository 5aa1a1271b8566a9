"""The NumPy API's input forms and errors."""

import subprocess
import sys

import numpy as np
import pytest

import alignloss
import conformance
from conformance import random_case
from devices import empty_problem

CASE = random_case("ctc", 3, 20, 6, 5, ragged=True)
SCORES = np.ascontiguousarray(CASE.scores.swapaxes(0, 1))
LABELS = (CASE.targets, CASE.input_lengths, CASE.target_lengths)
LOSS, GRADIENT = alignloss.ctc_loss_and_grad(SCORES, *LABELS)
FLAT = np.concatenate(CASE.target_list)


def test_the_default_layout_is_time_major():
    CASE.check(LOSS, GRADIENT.swapaxes(0, 1))


@pytest.mark.parametrize(
    "labels",
    [
        (FLAT, *LABELS[1:]),
        (FLAT.tolist(), CASE.input_lengths.tolist(), tuple(CASE.target_lengths)),
        (CASE.target_list, CASE.input_lengths),
        ([target.tolist() for target in CASE.target_list], *LABELS[1:]),
        (np.asfortranarray(CASE.targets), *LABELS[1:]),
        (np.pad(CASE.targets * 1.0, ((0, 0), (0, 30)), constant_values=np.nan), *LABELS[1:]),
        *([x.astype(t) for x in LABELS] for t in ("i1", "u2", "i4", ">i4", "u8", "f2", "f4", "f8")),
    ],
)
def test_forms_of_targets_and_lengths(labels):
    np.testing.assert_array_equal(alignloss.ctc_loss(SCORES, *labels), LOSS)


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


STRIDINGS = [
    np.asfortranarray,
    lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    lambda x: np.repeat(x, 2, axis=0)[::2],
    lambda x: np.repeat(x, 2, axis=2)[..., ::2],
    lambda x: np.pad(x, 3)[3:-3, 3:-3, 3:-3],
    misaligned,
]


@pytest.mark.parametrize("restride", STRIDINGS)
def test_any_strides_in_and_out(restride):
    scores, out = restride(SCORES), restride(np.full_like(SCORES, np.nan))
    assert alignloss.ctc_loss_and_grad(scores, *LABELS, out=out)[1] is out
    np.testing.assert_array_equal(out, GRADIENT)
    alignloss.ctc_loss_and_grad(scores, *LABELS, out=scores)
    np.testing.assert_array_equal(scores, GRADIENT)


def test_swapped_bytes_broadcast_scores_and_lists():
    swapped = SCORES.astype(SCORES.dtype.newbyteorder())
    alignloss.ctc_loss_and_grad(swapped, *LABELS, out=swapped)
    np.testing.assert_array_equal(swapped, GRADIENT)
    shared = np.broadcast_to(SCORES[:, :1], SCORES.shape)
    assert alignloss.ctc_loss(shared, *LABELS)[0] == LOSS[0]
    assert alignloss.ctc_loss([[[0.0, 0.0]]], [[1]]) == pytest.approx(np.log(2))


def test_out_may_overlap_the_scores_in_part():
    memory = np.concatenate([SCORES, SCORES[:1]])
    alignloss.ctc_loss_and_grad(memory[:-1], *LABELS, out=memory[1:])
    np.testing.assert_array_equal(memory[1:], GRADIENT)


@pytest.mark.parametrize("case", conformance.cases("rnnt"), ids=str)
def test_rnnt_in_place(case):
    copy = case.replace(scores=case.scores.copy())
    loss, gradient = copy.run(alignloss, out=copy.scores)
    assert gradient is copy.scores
    case.check(loss, gradient)
    arrays = (case.scores, case.target_list, case.input_lengths)
    case.check(alignloss.rnnt_loss(*arrays, blank=case.blank, from_logits=case.from_logits))


def test_a_negative_blank_counts_from_the_end():
    case = random_case("ctc", 2, 9, 5, 3, blank=3)
    case.check(*case.replace(blank=-2).run(alignloss))


@pytest.mark.parametrize("targets", [[], np.zeros((0, 4), int)])
def test_an_empty_batch(targets):
    loss, gradient = alignloss.ctc_loss_and_grad(np.zeros((5, 0, 3)), targets)
    assert (loss.shape, gradient.shape) == ((0,), (5, 0, 3))
    assert alignloss.rnnt_loss(np.zeros((0, 5, 5, 3)), targets).shape == (0,)
    assert alignloss.ctc_align(np.zeros((5, 0, 3)), targets).path.shape == (0, 5)


@pytest.mark.parametrize("case", conformance.bad_cases(), ids=str)
def test_bad_values_write_nothing(case):
    out = np.ones_like(case.scores)
    with pytest.raises(ValueError, match=f"(targets|input_lengths|target_lengths): {case.error}"):
        case.run(alignloss, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": SCORES[0]}, r"scores has shape \(3, 6\), but must be \(T, N, C\)"),
        ({"scores": SCORES.astype(int)}, "scores has type int64"),
        ({"scores": SCORES[..., :0]}, "number of classes is 0"),
        ({"layout": "CNT"}, "layout is 'CNT'"),
        ({"blank": 6}, "blank is 6"),
        ({"blank": -7}, "blank is -7"),
        ({"blank": 2**70}, "blank is 1180591620717411303424"),
        ({"blank": 0.5}, "blank is 0.5"),
        ({"targets": CASE.targets[:2]}, r"targets has shape \(2, 5\)"),
        ({"targets": CASE.target_list[:2]}, "targets has 2 sequences"),
        ({"targets": [[1], [[2]], [3]], "target_lengths": None}, r"sample 1 has shape \(1, 1\)"),
        ({"targets": [[1], [2], [3]]}, "sample 0 has length 5, but its target has 1 labels"),
        ({"targets": ["ab", "c", "d"]}, "targets has type <U2"),
        ({"targets": None}, "targets has type object"),
        ({"targets": FLAT, "target_lengths": None}, "needs target_lengths"),
        ({"targets": FLAT[1:]}, f"target_lengths sum to {len(FLAT)}"),
        ({"targets": FLAT + 0.5 * (np.arange(len(FLAT)) == 5)}, r"sample 1 has the value \d.5"),
        ({"targets": CASE.targets + 2**32}, "sample 0 has label 4294967"),
        ({"input_lengths": [20, 20]}, r"input_lengths has shape \(2,\)"),
        ({"input_lengths": [20, np.nan, 3]}, "input_lengths: sample 1 has the value nan"),
        ({"input_lengths": np.uint64([1, 2, 2**63])}, "sample 2 has the value 9223372036854775808"),
        ({"input_lengths": [True] * 3}, "input_lengths has type bool"),
        ({"out": SCORES[1:]}, r"out is float32 \(19, 3, 6\)"),
        ({"out": SCORES.astype(float)}, "out is float64"),
        ({"out": []}, "out is a list"),
        ({"out": np.broadcast_to(SCORES, SCORES.shape)}, "out is read-only"),
        (
            {"out": np.lib.stride_tricks.as_strided(SCORES, strides=(0, 24, 4))},
            "out overlaps itself",
        ),
        (
            {"out": np.lib.stride_tricks.as_strided(SCORES, strides=(36, 24, 4))},
            "out overlaps itself",
        ),
        ({"out": np.ma.array(SCORES)}, "out is a masked array"),
        ({"scores": np.ma.masked_less(SCORES, 0)}, "scores is a masked array"),
        ({"targets": np.ma.masked_equal(CASE.targets, 1)}, "targets is a masked array"),
        ({"input_lengths": np.ma.masked_equal([20, 3, 4], 3)}, "input_lengths is a masked array"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(
        zip(("scores", "targets", "input_lengths", "target_lengths"), (SCORES, *LABELS))
    )
    with pytest.raises(ValueError, match=message):
        alignloss.ctc_loss_and_grad(**arguments | change)


def test_bad_rnnt_arguments():
    scores = np.zeros((1, 4, 3, 5))
    with pytest.raises(ValueError, match="needs 4 target positions, but the scores have 3"):
        alignloss.rnnt_loss(scores, [[1, 2, 3]])
    for name in ("fastemit_lambda", "delay_penalty"):
        for value in (-1, np.nan, np.inf):
            with pytest.raises(ValueError, match=f"{name} is {value}"):
                alignloss.rnnt_loss(scores, [[1]], **{name: value})


@pytest.mark.parametrize(
    ("durations", "message"),
    [
        ([], "durations has 0 entries"),
        ([0], "durations is just 0"),
        ([-1, 1], "starts with -1"),
        ([0, 2, 1], "must ascend, but 1 follows 2"),
        ([1, 1], "must ascend, but 1 follows 1"),
        ([0, 1.5], "durations"),
        ([1, 2**40], "durations"),
        (3, "durations"),
        (range(5), "leaves no token beside the 5 durations"),
    ],
)
def test_bad_durations(durations, message):
    with pytest.raises(ValueError, match=message):
        alignloss.tdt_loss(np.zeros((1, 4, 2, 5)), [[1]], durations=durations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wildcard": 0}, "wildcard is 0"),
        ({"wildcard": 5}, "wildcard is 5"),
        ({"wildcard": 7}, "sample 0 has label 6"),
        ({"wildcard": 6, "wildcard_log_prob": np.nan}, "wildcard_log_prob is nan"),
    ],
)
def test_bad_wildcards(options, message):
    with pytest.raises(ValueError, match=message):
        alignloss.ctc_loss(SCORES[:, :1], [[1, 6]], **options)


def test_the_workspace_grows_with_threads_not_with_classes_or_samples():
    def size(samples, classes, threads):
        sizes = {"shape": (samples, 300, classes), "max_target_length": 20}
        return empty_problem(cuda=False, threads=threads, **sizes).workspace_size()

    assert size(64, 50_000, 2) == size(64, 50, 2)
    assert size(640, 50, 2) - size(64, 50, 2) == 8 * 576  # Where each target starts.
    assert size(64, 50, 4) == pytest.approx(2 * size(64, 50, 2), rel=0.01)


def test_thread_control(set_threads):
    set_threads(3)
    for bad in (0, -1, 257):
        with pytest.raises(ValueError, match=f"number of threads is {bad}"):
            set_threads(bad)
    assert alignloss.get_num_threads() == 3


def test_greedy_decoding():
    scores = np.eye(3)[[[1, 1, 0, 1, 2, 2], [0, 2, 2, 0, 1, 1]]]
    scores[1, 4:] = np.nan
    for blank, expected in ((0, [[1, 1, 2], [2]]), (-1, [[1, 0, 1], [0, 0]])):
        readings = alignloss.ctc_greedy_decode(scores, [6, 4], blank=blank, layout="NTC")
        assert [reading.tolist() for reading in readings] == expected
    assert len(alignloss.ctc_greedy_decode(scores.swapaxes(0, 1), [0, 0])[1]) == 0
    with pytest.raises(ValueError, match="sample 1 has NaN in frame 4"):
        alignloss.ctc_greedy_decode(scores, layout="NTC")
    with pytest.raises(ValueError, match="sample 0 has length 7"):
        alignloss.ctc_greedy_decode(scores, [7, 1], layout="NTC")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_report(monkeypatch):
    monkeypatch.setenv("ALIGNLOSS_ISA", "baseline")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    report = python("-m", "alignloss").stdout
    for part in (alignloss.__version__, "instruction set: baseline", "threads: 5", "cpu", "mxnet"):
        assert part in report
    monkeypatch.setenv("ALIGNLOSS_ISA", "sse9")
    assert "ALIGNLOSS_ISA is 'sse9', but this CPU offers" in python("-m", "alignloss").stderr
