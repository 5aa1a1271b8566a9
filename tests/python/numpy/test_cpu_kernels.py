"""What only the CPU's kernels do, through the NumPy API where it reaches."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import alignloss
import conformance
from alignloss._binding import GATHER, LATTICE, SCATTER
from conformance import KINDS, confident_case, make_case, random_case
from devices import Call, Host, assert_same_bits, run
from strategies import DTYPES, batches, examples


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", conformance.cases(*KINDS), ids=str)
def test_conformance(case, dtype):
    case = case.astype(dtype)
    loss, gradient = case.run(alignloss, zero_infinity=True)
    assert gradient.dtype == dtype
    assert loss.dtype == (np.float64 if dtype == np.float64 else np.float32)
    case.check(loss, gradient, no_alignment=0)


@pytest.mark.parametrize("deviation", [1, 30])
@pytest.mark.parametrize("shape", conformance.BENCHMARK_SHAPES, ids=str)
def test_float64_on_the_benchmark_shapes(shape, deviation):
    case = random_case(shape[0], 1, *shape[1:], deviation=deviation).astype(np.float64)
    case.check(*case.run(alignloss))


@examples(60)
@given(batches("ctc"))
def test_checkpoints_give_the_same_bits(case):
    assert_same_bits(run(Host(), case, lattice_bytes=1), case.run(alignloss))


def test_checkpoints_give_the_same_bits_on_long_confident_input():
    case = confident_case("ctc", 1500, 32, 200, deviation=1, lead=17)
    assert_same_bits(*(run(Host(), case, lattice_bytes=size) for size in (1, 2**30)))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_stages_apart_give_the_same_bits_on_any_threads(kind, threads):
    case = random_case(kind, 3, 400 if kind == "ctc" else 40, 500, 30, ragged=True)
    for steps in ((GATHER, LATTICE, SCATTER), (GATHER | LATTICE, SCATTER, SCATTER)):
        assert_same_bits(Call(Host(), case, threads=threads).run(*steps), case.run(alignloss))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_has_the_same_bits_whatever_the_threads_and_neighbours(kind, set_threads):
    case = random_case(kind, 5, 300 if kind == "ctc" else 50, 300, 40, ragged=True)
    set_threads(1)
    loss, gradient = case.run(alignloss)
    for threads in (2, 3, 8):
        set_threads(threads)
        np.testing.assert_array_equal(case.run(alignloss)[1], gradient)
        for n, target in enumerate(case.target_list):
            used = np.s_[n : n + 1, : case.input_lengths[n]]
            alone = make_case("alone", kind, case.scores[used], [target], options=case.options)
            alone = alone.run(alignloss)
            assert alone[0] == loss[n]
            np.testing.assert_array_equal(alone[1], gradient[used])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_convert_exactly_and_round_to_nearest_even(dtype):
    every_half = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        values = every_half.astype(np.float32)
        usable = np.isfinite(values) & ((np.abs(values) > 1e-37) | (values == 0))
        nothing = np.empty((usable.sum(), 0), int)
        loss = alignloss.ctc_loss(every_half[None, usable, None], nothing, from_logits=False)
        np.testing.assert_array_equal(loss, -values[usable])

        # With one class the gradient is minus the scale: here, the midpoints and their neighbours.
        ordered = np.sort(values[usable]).astype(float)
        middles = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
        scale = np.concatenate(
            [np.nextafter(middles, end) for end in (middles, 0 * middles, 2 * middles)]
        )
        scale = np.append(scale, np.float32([65519.9, 65520, np.inf, np.nan]))
        case = make_case(
            "", "ctc", np.zeros((len(scale), 1, 1)), [[]] * len(scale), from_logits=False
        )
        _, gradient = run(Host(), case.astype(dtype), scale=scale)
        np.testing.assert_array_equal(
            gradient.ravel().astype(float), -scale.astype(dtype).astype(float)
        )
