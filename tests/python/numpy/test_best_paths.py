import functools

import numpy as np
import pytest

import alignloss
import best_paths
import conformance
import devices
from alignloss import _binding, _warnings
from alignloss._numpy import arrays
from best_paths import DURATIONS, RNNT, STEPS

REALS = [np.float32, np.float64]


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("steps", STEPS)
def test_lattice_align_against_all_paths(steps, dtype, has_ties):
    best_paths.check_lattice_align(alignloss.lattice_align, steps, dtype, has_ties)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_faulty_score_gives_nan_in_its_own_sample(fault):
    scores = np.zeros((2, 3, 3, 2))
    scores[1, 2, 0, 0] = fault
    log_weight, taken = alignloss.lattice_align(scores, RNNT)
    np.testing.assert_array_equal(log_weight, [0, np.nan])
    assert taken[0].sum() == 5 and np.isnan(taken[1]).all()
    found = alignloss.rnnt_align(scores, [[1, 1], [1, 1]])
    assert found.start.tolist() == [[0, 0], [-1, -1]]
    assert np.isnan(found.log_prob[1]) and np.isnan(found.label_log_probs[1]).all()


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("durations", DURATIONS)
def test_rnnt_align_against_all_paths(durations, dtype):
    best_paths.check_rnnt_align(alignloss.rnnt_align, durations, dtype)


def test_tied_labels_come_first():
    best_paths.check_tied_labels_come_first(alignloss.rnnt_align)


def test_a_wide_lattice_has_the_path_that_a_cold_loss_picks():
    scores = np.random.default_rng(0).normal(size=(2, 60, 38, 2))
    log_weight, taken = alignloss.lattice_align(scores, RNNT, [60, 41], [37, 17])
    loss, occupancy = alignloss.lattice_loss(1e6 * scores, RNNT, [60, 41], [37, 17])
    np.testing.assert_allclose(log_weight, -loss / 1e6)
    np.testing.assert_allclose(taken, occupancy, atol=1e-9)


def test_rnnt_align_takes_log_probs_and_names_bad_labels():
    logits = np.random.default_rng(0).normal(size=(1, 9, 4, 5))
    expected = alignloss.rnnt_align(logits, [[1, 4, 2]])
    found = alignloss.rnnt_align(best_paths.log_softmax(logits), [[1, 4, 2]], from_logits=False)
    np.testing.assert_allclose(np.hstack([*found[:3]]), np.hstack([*expected[:3]]))
    with pytest.raises(ValueError, match="has label 4 at position 1, but the 3 classes"):
        alignloss.rnnt_align(logits, [[1, 4, 2]], durations=[0, 1])


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, *REALS])
@pytest.mark.parametrize("layout", ["NLT", "NTL"])
def test_maximum_path_against_all_paths(layout, dtype, has_ties):
    best_paths.check_maximum_path(alignloss.maximum_path, layout, dtype, has_ties)


def test_maximum_path_is_a_path_of_the_bare_lattice():
    value = np.random.default_rng(0).normal(size=(1, 1100, 45))
    arcs = np.repeat(value[..., None], 2, 3)
    arcs[0, -1, :, 1] = -np.inf  # The last frame has the last token.
    expected = alignloss.lattice_align(arcs, [(1, 0), (1, 1)])[1].sum(3)
    np.testing.assert_array_equal(alignloss.maximum_path(value, value < 9, layout="NTL"), expected)
    by_token = value.swapaxes(1, 2).copy()
    np.testing.assert_array_equal(alignloss.maximum_path(by_token, by_token < 9)[0].T, expected[0])


def test_maximum_path_warns_of_a_sample_with_no_path(monkeypatch):
    monkeypatch.setattr(_warnings, "_warned", set())
    with pytest.warns(UserWarning, match="sample 3, as its 2 tokens have no path through its 3"):
        best_paths.check_faults_stay_in_their_sample(alignloss.maximum_path)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0), (2, 1, 1), (1, 1, 5)])
def test_maximum_path_of_small_shapes(shape):
    np.testing.assert_array_equal(alignloss.maximum_path(*np.ones((2, *shape))), np.ones(shape))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "TNL"}, "layout is 'TNL'"),
        ({"mask": np.ones((1, 3, 2))}, r"shapes \(1, 2, 3\) and \(1, 3, 2\)"),
        ({"value": np.ones((1, 2, 3), int)}, "value has type int64"),
        ({"mask": [[[1, 1, 1], [1, 0, 1]]]}, "sample 0 is not a rectangle"),
        ({"mask": [[[1, 1, 0], [1, 1, 1]]]}, "sample 0 is not a rectangle"),
        ({"mask": [[[0, 0, 0], [0, 1, 1]]]}, "sample 0 is not a rectangle"),
        (dict.fromkeys(["value", "mask"], np.broadcast_to(1.0, (1, 2, 2**30 + 1))), "1073741825"),
    ],
)
def test_maximum_path_names_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        alignloss.maximum_path(**{"value": np.ones((1, 2, 3)), "mask": np.ones((1, 2, 3))} | change)


@pytest.mark.parametrize("order", devices.ORDERS)
@pytest.mark.parametrize("has_wildcard", [False, True])
def test_the_shim_aligns_logits_as_the_cpu_does(monkeypatch, order, has_wildcard):
    case = conformance.random_case("ctc", 3, 90, 7, 40, ragged=True)
    case.scores[2, 1, 3] = np.nan
    case.targets[:, 5] = 7 if has_wildcard else 1
    batch = (case.scores, case.targets, case.input_lengths, case.target_lengths)
    expected = alignloss.ctc_align(*batch, layout="NTC", wildcard=7)
    on_shim = functools.partial(
        arrays.describe, cuda=True, stream=devices.shim().reset(order).stream
    )
    monkeypatch.setattr(arrays, "describe", on_shim)
    found = alignloss.ctc_align(*batch, layout="NTC", wildcard=7)
    assert found.path[0].min() >= 0 and np.isnan(found.log_prob[2])
    np.testing.assert_array_equal(found.path, expected.path)
    np.testing.assert_allclose(found.frame_log_probs, expected.frame_log_probs, 1e-6, 1e-6)
    np.testing.assert_allclose(found.log_prob, expected.log_prob, 1e-6)


@pytest.mark.parametrize(
    ("options", "outputs", "message"),
    [
        ({"best_path": 1}, {}, "best_path does not apply to CTC"),
        ({"kind": _binding.RNNT, "best_path": 1, "delay_penalty": 1}, {}, "takes no delay_penalty"),
        ({"kind": _binding.RNNT}, {"label_frames": 8, "label_log_probs": 8}, "with best_path"),
        ({"kind": _binding.RNNT, "best_path": 1}, {"label_frames": 8}, "come together"),
        ({"kind": _binding.MONOTONIC}, {}, "a node has just one score"),
        ({"kind": _binding.MONOTONIC, "shape": (0, 1, 1, 1)}, {}, "only to alignloss_align"),
    ],
)
def test_the_c_interface_names_a_misused_option(options, outputs, message):
    problem = devices.empty_problem(**{"cuda": False, "shape": (0, 1, 1, 2)} | options)
    with pytest.raises(ValueError, match=message):
        problem.compute(_binding.GATHER | _binding.LATTICE, **outputs)
