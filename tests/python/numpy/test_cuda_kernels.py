"""What only the CUDA kernels do. tests/gpu repeats this file on hardware."""

import numpy as np
import pytest
from hypothesis import given

import conformance
import devices
from alignloss import _binding
from conformance import KINDS, random_case
from devices import Host, run
from strategies import batches, examples


@pytest.fixture
def device():
    return devices.shim().reset()


@pytest.mark.parametrize("case", conformance.confident_cases(), ids=str)
def test_accuracy_promise_on_confident_scores(device, case):
    case.check(*run(device, case))


@examples(100)
@given(batches("ctc"))
def test_unmerged_ctc_matches_the_cpu(device, case):
    expected = run(Host(), case.astype(np.float64), kind=_binding.CTC_UNMERGED)
    case.check(*run(device, case, kind=_binding.CTC_UNMERGED), expected=expected)


@pytest.mark.parametrize("case", conformance.bad_cases(*KINDS), ids=str)
def test_bad_integers_on_the_device_give_that_sample_nan(device, case):
    loss, gradient = run(device, case, on_device=True, zero_infinity=True)
    is_bad = np.arange(len(loss)) == min(1, len(loss) - 1)
    assert np.isnan(loss[is_bad]).all()
    assert np.isnan(gradient[is_bad][:, 0, ..., 0].flat[0])
    arrays = ("scores", "targets", "input_lengths", "target_lengths")
    others = case.replace(**{name: getattr(case, name)[~is_bad] for name in arrays})
    others.check(loss[~is_bad], gradient[~is_bad])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("field", ["targets", "input_lengths", "target_lengths"])
@pytest.mark.parametrize("value", [2**32 + 1, -(2**63), 2**63 - 1])
def test_integers_past_32_bits_on_the_device_give_nan(device, kind, field, value):
    case = random_case(kind, 2, 9, 5, 3)
    getattr(case, field)[0] = value
    assert np.isnan(run(device, case, on_device=True)[0]).tolist() == [True, False]


def test_a_target_on_the_device_that_outgrows_the_rnnt_scores_gives_nan(device):
    case = random_case("rnnt", 2, 4, 5, 6)
    case = case.replace(scores=case.scores[:, :, :4], target_lengths=np.array([3, 4]))
    assert np.isnan(run(device, case, on_device=True)[0]).tolist() == [False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 8, 10])
def test_flat_lengths_on_the_device_that_do_not_add_up_give_nan(device, kind, count):
    case = random_case(kind, 3, 9, 5, 3)
    loss, _ = run(device, case, on_device=True, flat=True, flat_target_count=count)
    assert np.isnan(loss).all()


def test_too_many_rows_are_refused(device):
    with pytest.raises(ValueError, match=r"1073741824 rows .* limit on CUDA is 2\^29"):
        devices.empty_problem(shape=(2**15, 2**15, 2)).workspace_size()


@pytest.mark.parametrize("durations", [(0, 1, 2, 3, 4), (1,), (0, 4), (2, 3), (0, 1, 5)], ids=str)
@pytest.mark.parametrize(("frames", "labels"), [(1, 0), (13, 5), (37, 33), (9, 300)])
def test_tdt_on_its_wavefront_and_past_its_reach(device, frames, labels, durations):
    case = random_case("tdt", 3, frames, 6, labels, deviation=3, ragged=True, durations=durations)
    case.check(*run(device, case))


def test_tdt_leaves_only_the_samples_with_huge_masks_to_the_general_lattice(device):
    case = random_case("tdt", 3, 20, 9, 6, durations=(0, 1, 2, 3, 4))
    plain = run(device, case)
    case = case.replace(scores=case.scores.copy())
    case.scores[1, ..., case.targets[1, 2]] = -1e9
    masked = run(device, case)
    case.check(*masked)
    for before, after in zip(plain, masked):
        np.testing.assert_array_equal(before[::2], after[::2])
