"""The promise of docs/numerics.md on hard input, on each device."""

import ml_dtypes
import numpy as np
import pytest

import alignloss
import conformance
import devices
from alignloss import reference
from conformance import KINDS, confident_case, make_case, random_case
from devices import in_every_order, run
from strategies import DTYPES


def in_double(case):
    """For large cases, in place of the slow reference, which test_cpu_kernels.py holds it to."""
    return case.astype(np.float64).run(alignloss)


@pytest.mark.parametrize("deviation", [1, 30])
@pytest.mark.parametrize("shape", conformance.BENCHMARK_SHAPES, ids=str)
def test_the_benchmark_shapes(device, shape, deviation):
    case = random_case(shape[0], 1, *shape[1:], deviation=deviation)
    case.check(*run(device.reset("ascending"), case), expected=in_double(case))


@pytest.mark.parametrize("case", conformance.confident_cases(), ids=str)
def test_confident_scores(device, case):
    case.check(*run(device, case))


@pytest.mark.parametrize("frames", [7_500, 31_000])
def test_long_confident_ctc(device, frames):
    if frames > 15_000 and isinstance(device, devices.Shim):
        pytest.skip("it takes a minute on the shim")
    case = confident_case("ctc", frames, 32, frames // 7, deviation=1, lead=17)
    case.check(*run(device.reset("ascending"), case), expected=in_double(case))


@pytest.mark.parametrize("lead", [10, 11, 12])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_silence(device, kind, lead):
    case = random_case(kind, 1, 50_000 if kind == "ctc" else 10_000, 6, 3, deviation=0)
    case.scores[..., 0] = lead
    case.check(*run(device.reset("ascending"), case), expected=in_double(case))


@pytest.mark.parametrize("deviation", [0, 1])
@pytest.mark.parametrize("lead", [10, 15, 20, 25])
@pytest.mark.parametrize(
    "shape",
    [("ctc", 60, 5, 8), ("ctc", 600, 100, 80), ("rnnt", 60, 28, 12), ("tdt", 60, 28, 12)],
    ids=str,
)
def test_a_converged_gradient_is_right_relative_to_its_norm(device, shape, lead, deviation):
    case = confident_case(*shape, deviation=deviation, lead=lead)
    expected = case.expected[1]
    assert np.linalg.norm(run(device, case)[1] - expected) < 1e-4 * np.linalg.norm(expected)


def test_float64_scores_whose_partial_sums_overflow(device):
    case = make_case("", "ctc", np.zeros((1, 80, 1)), [[]], from_logits=False)
    loss, gradient = run(
        device, case.replace(scores=np.tile([2.0**1023, -(2.0**1023)], 40).reshape(1, -1, 1))
    )
    assert loss == 0
    assert (gradient == -1).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_never_takes_a_gradient_past_one(device, kind, dtype):
    _, gradient = run(device, random_case(kind, 300, 20, 4, 10, deviation=35).astype(dtype))
    assert np.abs(gradient).max() == 1


@pytest.mark.parametrize(("kind", "held"), [("ctc", 0), ("ctc", 2), ("rnnt", 0)])
def test_a_class_held_for_long_leaks_no_occupancy(device, kind, held):
    case = random_case(kind, 1, 4000, 4, 2).replace(targets=np.array([[2, 1]]))
    is_masked = np.arange(4) != held
    case.scores[0, 3:-3][..., is_masked] = -np.inf
    loss, gradient = run(device, case)
    case.check(loss, gradient)
    assert (gradient[0, 3:-3][..., is_masked] == 0).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mask", [-3e4, -65504, -1e5, -2e6, -3e6, -1e9])
@pytest.mark.parametrize("labels", [5, 35])
def test_a_finite_mask_that_cannot_be_avoided_is_exact(device, kind, mask, labels):
    case = random_case(kind, 2, 40 + labels, 6 * labels, labels)
    case.scores[..., case.targets[0, 2]] = mask
    case.check(*in_every_order(device, case))


@pytest.mark.parametrize("mask", [-1e5, -1e9])
@pytest.mark.parametrize("kind", KINDS)
def test_a_finite_mask_in_float64(device, kind, mask):
    # The reference rounds such sums itself, so it gets a mask that is just as surely paid once.
    case = random_case(kind, 1, 40, 6, 5).astype(np.float64)
    case.targets[:] = [1, 2, 3, 4, 1]
    case.scores[..., 3] = -200
    loss, gradient = case.run(reference)
    case.scores[..., 3] = mask
    case.check(*run(device, case), expected=(loss - 200 - mask, gradient))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_number_as_a_mask_that_cannot_be_avoided(device, kind, dtype, from_logits):
    case = random_case(kind, 2, 40, 6, 5).astype(dtype).replace(from_logits=from_logits)
    case.scores[..., case.targets[0, 2]] = ml_dtypes.finfo(dtype).min
    loss, gradient = run(device, case)
    assert loss[0] >= -0.99 * float(ml_dtypes.finfo(dtype).min)
    np.testing.assert_allclose(loss, case.run(alignloss)[0], 1e-6, equal_nan=False)
    assert (np.abs(gradient.astype(float)) <= 1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_logits_far_from_zero(device, kind):
    case = random_case(kind, 2, 30, 9, 5, deviation=5)
    case.scores[:] += np.float32([1e6, -3e7]).reshape(2, *[1] * (case.scores.ndim - 1))
    case.check(*run(device, case))


def test_a_large_peaked_vocabulary_is_summed_accurately(device):
    scores = np.full((1, 3, 250_000), -17.0)
    scores[0, :, 0] = 0
    case = make_case("many tiny terms", "ctc", scores, [[]])
    case.check(*run(device, case))


@pytest.mark.parametrize("kind", ["ctc", "rnnt"])
def test_a_loss_that_is_all_but_zero_is_not_negative(device, kind):
    case = random_case(kind, 200, 2, 2, 1 if kind == "ctc" else 0)
    case.scores[..., 0] += 40
    case.scores[:, 0, ..., 1] += 80 * (kind == "ctc")
    loss, _ = run(device, case)
    assert not np.signbit(loss).any()
    assert (loss < 1e-6).all()
