"""PyTorch's best paths, as tests for any device. An importer's `place` fixture says which."""

import numpy as np
import pytest
import torch

import alignloss.torch
import best_paths
import conformance
from best_paths import DURATIONS, STEPS


def on_arrays(function, place):
    """With NumPy's interface."""

    def call(*arguments, **keywords):
        moved = (
            torch.tensor(x, device=place) if isinstance(x, np.ndarray) else x for x in arguments
        )
        results = function(*moved, **keywords)
        assert results[0].device.type == place
        if isinstance(results, torch.Tensor):
            return results.cpu().numpy()
        arrays = [x.cpu().numpy() for x in results]
        return type(results)(*arrays) if hasattr(results, "_fields") else arrays

    return call


@pytest.mark.parametrize(("dtype", "has_ties"), [(np.float32, True), (np.float64, False)])
@pytest.mark.parametrize("steps", STEPS)
def test_lattice_align(place, steps, dtype, has_ties):
    function = on_arrays(alignloss.torch.lattice_align, place)
    best_paths.check_lattice_align(function, steps, dtype, has_ties)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("durations", DURATIONS)
def test_rnnt_align(place, durations, dtype):
    best_paths.check_rnnt_align(on_arrays(alignloss.torch.rnnt_align, place), durations, dtype)


def test_tied_labels_come_first(place):
    best_paths.check_tied_labels_come_first(on_arrays(alignloss.torch.rnnt_align, place))


@pytest.mark.parametrize(("dtype", "has_ties"), [(np.float16, True), (np.float64, False)])
@pytest.mark.parametrize("layout", ["NLT", "NTL"])
def test_maximum_path(place, layout, dtype, has_ties):
    function = on_arrays(alignloss.torch.maximum_path, place)
    best_paths.check_maximum_path(function, layout, dtype, has_ties)


@pytest.mark.filterwarnings("ignore:alignloss")
def test_maximum_path_keeps_faults_in_their_sample(place):
    best_paths.check_faults_stay_in_their_sample(on_arrays(alignloss.torch.maximum_path, place))


@pytest.mark.parametrize("labels", [31, 32, 600])
def test_lattices_wider_than_a_warp_and_a_block(place, labels):
    random = np.random.default_rng(0)
    value = random.normal(size=(1, labels, labels + 45)).astype(np.float32).round()
    found = on_arrays(alignloss.torch.maximum_path, place)(value, value < 9)
    np.testing.assert_array_equal(found, alignloss.maximum_path(value, value < 9))

    arcs = random.normal(size=(1, 9, labels + 1, 4)).astype(np.float32).round()
    steps = [(1, 0), (0, 1), (2, 1), (3, 0)]
    found = on_arrays(alignloss.torch.lattice_align, place)(arcs, steps)
    np.testing.assert_array_equal(found[1], alignloss.lattice_align(arcs, steps)[1])

    scores = random.normal(size=(1, labels * 3 // 2 + 9, 6)).astype(np.float32).round()
    targets = random.integers(1, 7, (1, labels))
    path, terms = on_arrays(alignloss.torch.forced_align, place)(scores, targets, wildcard=6)
    expected = alignloss.ctc_align(scores, targets, layout="NTC", from_logits=False, wildcard=6)
    assert path.min() >= 0
    np.testing.assert_array_equal([path, terms], [expected.path, expected.frame_log_probs])


@pytest.mark.filterwarnings("ignore:forced_align")
@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_forced_align_matches_the_numpy_api(place, case):
    arrays = (case.scores, case.targets, case.input_lengths, case.target_lengths)
    path, scores = on_arrays(alignloss.torch.forced_align, place)(*arrays, case.blank)
    expected = alignloss.ctc_align(*arrays, blank=case.blank, layout="NTC", from_logits=False)
    np.testing.assert_array_equal(path, expected.path)
    np.testing.assert_array_equal(scores, expected.frame_log_probs)


@pytest.mark.parametrize("case", conformance.bad_cases("ctc"), ids=str)
def test_forced_align_names_bad_input(place, case):
    arrays = (case.scores, case.targets, case.input_lengths, case.target_lengths)
    with pytest.raises(ValueError, match=case.error):
        on_arrays(alignloss.torch.forced_align, place)(*map(np.asarray, arrays))
