"""The kernels against the reference, on each device. tests/gpu repeats it on hardware."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import conformance
from alignloss import reference
from alignloss._binding import GATHER, LATTICE, SCATTER
from conformance import KINDS, make_case, random_case
from devices import Call, assert_same_bits, in_every_order, run
from strategies import DTYPES, batches, examples

# Positions are one more than labels. A vector holds 8 or 16, a warp 32, and a block 512.
WIDTHS = [0, 1, 7, 8, 15, 16, 30, 31, 32, 33, 63, 64, 65, 510, 511, 512, 513, 1025]


@pytest.mark.parametrize("case", conformance.cases(*KINDS), ids=str)
def test_conformance(device, case):
    case.check(*in_every_order(device, case))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("case", conformance.cases(*KINDS), ids=str)
def test_conformance_in_other_types(device, case, dtype):
    case = case.astype(dtype)
    case.check(*run(device, case, zero_infinity=True, on_device=True), no_alignment=0)


@pytest.mark.parametrize("labels", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_label_lengths_around_warps_and_blocks(device, kind, labels):
    # Tight enough that each half of the CTC lattice crosses into another strip.
    case = random_case(
        kind, 2, labels * 5 // 4 + 2 if kind == "ctc" else 11, 9, labels, ragged=True
    )
    case.check(*in_every_order(device, case))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("burst", ["early", "late"])
def test_an_alignment_that_crosses_blocks_in_one_half(device, burst, dtype):
    case = random_case("ctc", 1, 1400, 40, 600).astype(dtype)
    case.scores[0, np.s_[680:] if burst == "early" else np.s_[:720], 0] += 20
    case.check(*in_every_order(device, case))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "classes", [2, 15, 64, 65, 257, 512, 513, 1025, 2049, 4096, 8197, 17001, 33001]
)
@pytest.mark.parametrize("kind", KINDS)
def test_row_lengths_around_packs_warps_and_blocks(device, kind, classes, dtype):
    case = random_case(kind, 2, 5, classes, 2, ragged=True, blank=classes // 2).astype(dtype)
    results = in_every_order(device, case)
    case.check(*results)
    assert_same_bits(run(device, case, misalignment=1), results)
    assert_same_bits(run(device, case, misalignment=3, in_place=True, time_major=True), results)


@examples(200)
@given(batches("ctc"), st.booleans(), st.booleans())
def test_ctc_matches_the_reference(device, case, on_device, flat):
    loss, gradient = run(device, case, on_device=on_device, flat=flat)
    case.check(loss, gradient)
    alone, unwritten = Call(device, case).run(GATHER | LATTICE)
    np.testing.assert_array_equal(alone, loss)
    assert np.isnan(unwritten).all()


@examples(150)
@given(
    batches("rnnt"),
    st.sampled_from([0, 0, 0.25]),
    st.sampled_from([0, 0, 0.03, 2.0]),
    st.sampled_from([0, 0, 0.1]),
    st.booleans(),
)
def test_rnnt_matches_the_reference(device, case, fastemit_lambda, delay_penalty, clamp, flat):
    options = {"fastemit_lambda": fastemit_lambda, "delay_penalty": delay_penalty}
    loss, gradient = case.run(reference, **options)
    expected = loss, gradient.clip(-clamp, clamp) if clamp else gradient
    weights = np.linspace(-2, 1, len(loss))
    results = run(device, case, clamp=clamp, scale=weights, on_device=True, flat=flat, **options)
    case.check(*results, expected=expected, weights=weights)


@examples(150)
@given(batches("tdt"), st.sampled_from([0, 0, 0.25]), st.sampled_from([0, 0, 0.03, 2.0]))
def test_tdt_matches_the_reference(device, case, fastemit_lambda, delay_penalty):
    options = {"fastemit_lambda": fastemit_lambda, "delay_penalty": delay_penalty}
    weights = np.linspace(-2, 1, len(case.scores))
    results = run(device, case, scale=weights, on_device=True, **options)
    case.check(*results, expected=case.run(reference, **options), weights=weights)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_scores_used_as_given_matter_only_at_the_targets_classes(device, kind, value):
    case = random_case(kind, 2, 12, 4, 4).replace(from_logits=False)
    case.targets[:] = [[1, 2, 1, 2], [1, 2, 3, 1]]
    case.scores[:, 5, ..., 3] = value
    loss, gradient = run(device, case)
    case.check(loss, gradient)
    assert np.isnan(loss).tolist() == [False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_has_the_same_bits_whatever_its_neighbours(device, kind):
    case = random_case(kind, 4, 150 if kind == "ctc" else 9, 61, 70, ragged=True)
    loss, gradient = run(device, case, time_major=True)
    for n, target in enumerate(case.target_list):
        used = np.s_[n : n + 1, : case.input_lengths[n], : len(target) + 1]
        used = used[:2] if kind == "ctc" else used
        alone = make_case("alone", kind, case.scores[used], [target], options=case.options)
        assert_same_bits(run(device, alone), (loss[n : n + 1], gradient[used]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "steps",
    [
        (GATHER, LATTICE, SCATTER),
        (GATHER | LATTICE, SCATTER, SCATTER),
        (GATHER, LATTICE | SCATTER),
        (GATHER | LATTICE | SCATTER, SCATTER),
    ],
    ids=str,
)
def test_stages_apart_give_the_same_bits(device, kind, steps):
    case = random_case(kind, 3, 50, 11, 34, ragged=True)
    weights = np.array([0.5, -3, 0])
    together = run(device, case, scale=weights)
    case.check(*together, weights=weights)
    assert_same_bits(Call(device, case, scale=weights).run(*steps), together)


@pytest.mark.parametrize("offset", [1, 4, 16, 24, 48])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_saved_may_be_copied_to_any_address(device, kind, dtype, offset):
    case = random_case(kind, 3, 40, 11, 18, ragged=True).astype(dtype)
    for first, rest in ((GATHER, LATTICE | SCATTER), (GATHER | LATTICE, SCATTER)):
        before, after = (Call(device, case, saved_offset=at) for at in (0, offset))
        before.run(first, first)
        after.view("saved")[:] = before.view("saved")
        np.testing.assert_array_equal(after.run(rest)[1], run(device, case)[1])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("case", conformance.cases("rnnt", "tdt"), ids=str)
def test_transducers_in_chunks_of_time(device, case, on_device):
    frames = case.scores.shape[1]
    chunks = [(start, min(4, frames - start)) for start in range(0, frames, 4)]
    options = {"delay_penalty": 0.01, "on_device": on_device}
    results = Call(device, case, in_place=True, **options).run(
        *[(GATHER, *chunk) for chunk in reversed(chunks)],
        LATTICE,
        *[(SCATTER, *chunk) for chunk in chunks],
    )
    assert_same_bits(results, run(device, case, **options))


def test_rnnt_scores_padded_past_the_targets(device):
    case = random_case("rnnt", 2, 7, 5, 40)
    case = case.replace(targets=case.targets[:, :3], target_lengths=np.array([3, 1]))
    case.check(*run(device, case, on_device=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("integer_type", [np.int32, np.int64])
@pytest.mark.parametrize("on_device", [False, True])
def test_flat_targets_of_many_samples_with_a_loose_bound(device, kind, integer_type, on_device):
    case = random_case(kind, 70, 40 if kind == "ctc" else 2, 5, 29, ragged=True)
    options = {"on_device": on_device, "integer_type": integer_type, "max_target_length": 2**30}
    results = run(device, case, flat=True, **options)
    case.check(*results)
    assert_same_bits(results, run(device, case))


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_left_out_mean_the_whole_arrays(device, kind):
    case = random_case(kind, 2, 9, 5, 3)
    absent = {name: (0, 8, b"absent") for name in ("input_lengths", "target_lengths")}
    for on_device in (False, True):
        case.check(*run(device, case, on_device=on_device, **absent))


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(device, kind):
    loss, gradient = run(device, random_case(kind, 0, 4, 3, 2))
    assert loss.size == gradient.size == 0


@pytest.mark.parametrize("case", conformance.bad_cases(*KINDS), ids=str)
def test_bad_integers_on_the_host_are_refused(device, case):
    with pytest.raises(ValueError, match=case.error):
        run(device, case)
