"""Many CTC targets for one input, by `input_indices` or by a stride of 0, on each device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import alignloss
import conformance
from alignloss import reference
from alignloss._binding import GATHER, LATTICE, SCATTER
from conformance import confident_case, make_case, random_case
from devices import ORDERS, Call, assert_same_bits, run
from strategies import batches, examples

STEPS = [(), (GATHER | LATTICE, SCATTER), (GATHER, LATTICE, SCATTER, SCATTER), (GATHER, 6)]


def sharing(case, indices):
    """The same targets on copies of the inputs that `indices` name."""
    return case.replace(scores=case.scores[indices], recorded=None)


def shared_call(device, case, inputs, indices, **options):
    return Call(device, case, inputs=inputs, input_indices=list(indices), **options)


def check(case, inputs, indices, results, weights=None):
    """`case` has the copies. The summed gradient keeps the promise for each target in it."""
    loss, gradient = results
    case.check(loss)
    weights = np.ones(len(indices)) if weights is None else weights
    expected, room = np.zeros(inputs.shape), np.zeros((len(inputs), 1, 1))
    np.add.at(expected, indices, case.expected[1] * weights[:, None, None])
    np.add.at(room, indices, np.maximum(np.abs(weights), 1)[:, None, None])
    room *= 1e-10 if inputs.dtype == np.float64 else 2e-5
    room = room + conformance.OUTPUT_ROUNDING.get(inputs.dtype.name, 0) * np.abs(expected)
    gradient = gradient.astype(float)
    assert (np.isnan(gradient) == np.isnan(expected)).all()
    assert not (np.abs(gradient - expected) > room).any()


@examples(60)
@given(case=batches("ctc"), data=st.data())
def test_random_batches(device, case, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    inputs, count = case.scores, data.draw(st.integers(0, 6))
    indices, rows = rng.integers(len(inputs), size=(2, count))
    case = sharing(case, indices).replace(
        targets=case.targets[rows],
        target_lengths=rng.integers(case.target_lengths[rows] + 1),
        input_lengths=case.input_lengths[rows],
    )
    weights, steps = rng.uniform(-2, 2, count).astype(np.float32), data.draw(st.sampled_from(STEPS))
    flags = ["on_device", "flat", "time_major"] + ["in_place"] * (len(steps) < 3)
    options = {name: data.draw(st.booleans()) for name in flags}
    results = shared_call(device, case, inputs, indices, scale=weights, **options).run(*steps)
    check(case, inputs, indices, results, weights)
    assert_same_bits(results[:1], run(device, case)[:1])


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_each_case_with_each_target_twice(device, case):
    inputs, indices = case.scores, np.tile(np.arange(len(case.scores))[::-1], 2)
    lists = ("targets", "input_lengths", "target_lengths")
    case = sharing(case, indices).replace(**{x: getattr(case, x)[indices] for x in lists})
    check(case, inputs, indices, shared_call(device, case, inputs, indices).run())


@pytest.mark.parametrize("from_logits", [True, False])
def test_wildcards(device, from_logits):
    inputs, indices = random_case("ctc", 1, 20, 6, 1).scores, np.zeros(3, int)
    options = {"from_logits": from_logits, "options": {"wildcard": 6, "wildcard_log_prob": -0.7}}
    case = make_case("keywords", "ctc", inputs[indices], [[6, 1, 2, 6], [6], [3, 3]], **options)
    check(case, inputs, indices, shared_call(device, case, inputs, indices).run())


@pytest.mark.parametrize("classes", [30, 600])
@pytest.mark.parametrize("lead", [17, 25])
def test_a_converged_models_tiny_gradient_keeps_its_own_precision(device, classes, lead):
    single, indices = confident_case("ctc", 60, classes, 8, deviation=1, lead=lead), [0, 0, 0]
    case = make_case("thrice", "ctc", single.scores[indices], [single.targets[0]] * 3)
    gradient = shared_call(device, case, single.scores, indices, scale=[1, 0.5, 2]).run()[1]
    expected = 3.5 * single.expected[1]
    assert np.linalg.norm(gradient - expected) < 1e-4 * np.linalg.norm(expected)


def test_the_gradient_has_the_same_bits_whatever_the_threads(device):
    case, indices = random_case("ctc", 40, 50, 300, 9, ragged=True), np.arange(40) % 3
    first, *others = (
        shared_call(
            device.reset(order), sharing(case, indices), case.scores[:3], indices, threads=threads
        ).run()
        for threads, order in enumerate(ORDERS, 1)
    )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("classes", [7, 600])
@pytest.mark.parametrize("steps", STEPS)
def test_a_stride_of_0_gives_the_bits_of_copies(device, classes, steps):
    case = random_case("ctc", 5, 37, classes, 6, ragged=True)
    call = Call(device, case)
    call.score_strides = [0, *call.options["strides"][1:]]
    assert_same_bits(call.run(*steps), run(device, sharing(case, [0] * 5)))


@pytest.mark.parametrize("layout", ["TNC", "NTC"])
def test_the_numpy_functions(layout):
    scores = np.random.default_rng(0).normal(size=(3, 9, 5))
    targets, frames, indices = [[1, 2], [3], [], [4] * 6], np.array([9, 2, 7]), [2, 0, 2, 0]
    losses, each = reference.ctc_loss_and_grad(
        scores[indices], targets, frames[indices], layout="NTC"
    )
    expected = np.stack([each[1] + each[3], np.zeros((9, 5)), each[0] + each[2]])
    if layout == "TNC":
        scores, expected = scores.swapaxes(0, 1), expected.swapaxes(0, 1)
    options = {"input_indices": indices, "layout": layout}
    np.testing.assert_allclose(alignloss.ctc_loss(scores, targets, frames, **options), losses)
    found = alignloss.ctc_loss_and_grad(scores, targets, frames, out=scores, **options)
    np.testing.assert_allclose(found[0], losses)
    np.testing.assert_allclose(scores, expected, atol=1e-12)


def test_no_targets_give_no_losses_and_a_gradient_of_0():
    losses, gradient = alignloss.ctc_loss_and_grad(np.ones((4, 2, 3)), [], input_indices=[])
    assert losses.shape == (0,) and gradient.shape == (4, 2, 3) and not gradient.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_indices": [0, 2, 1]}, "target 1 names input 2, but the scores hold 2 inputs"),
        ({"input_indices": [0, 0, -1]}, "target 2 names input -1"),
        ({"input_indices": [0, 0.5, 1]}, "input_indices: sample 1 has the value 0.5"),
        ({"input_indices": [[0, 0, 1]]}, r"input_indices has shape \(1, 3\), but must be \(M,\)"),
        ({"input_indices": [0, 0]}, "targets has 3 sequences, but the batch has 2"),
        ({"input_indices": np.broadcast_to(0, 2**31)}, "must be from 0 to 1073741824"),
        (
            {"input_lengths": [4, 4, 4]},
            r"input_lengths has shape \(3,\), but the batch needs \(2,\)",
        ),
        ({"input_lengths": [4, 5]}, "input_lengths: sample 1 has length 5"),
        ({"targets": [[1], [1], [3]]}, "targets: sample 2 has label 3"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"targets": [[1], [2], [1]], "input_indices": [0, 0, 0]} | changes
    with pytest.raises(ValueError, match=message):
        alignloss.ctc_loss(np.zeros((4, 2, 3)), **arguments)


def test_the_core_checks_the_indices_too(device):
    case = random_case("ctc", 2, 5, 4, 2)
    for indices, message in (([0, 1], "target 1 names input 1"), ([0], "has 1 entries")):
        with pytest.raises(ValueError, match=message):
            shared_call(device, case, case.scores[:1], indices)
