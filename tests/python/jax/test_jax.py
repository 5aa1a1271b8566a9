import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import blank_labels
import conformance
from alignloss import reference
from alignloss.jax import ctc_loss, rnnt_loss, tdt_loss

# This also shows that importing alignloss.jax does not start JAX's backends.
jax.config.update("jax_num_cpu_devices", 4)

CTC = conformance.random_case("ctc", 8, 21, 7, 6, ragged=True, blank=6)
RNNT = conformance.random_case("rnnt", 8, 9, 5, 4, ragged=True)
TDT = conformance.random_case("tdt", 3, 9, 5, 4, ragged=True)
STREAMING = {"fastemit_lambda": 0.125, "delay_penalty": 0.0625}
both_losses = pytest.mark.parametrize("case", [CTC, RNNT], ids=["ctc", "rnnt"])
# JAX raises either, depending on whether the call was waited for.
RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def arrays_of(case):
    def paddings(lengths, array):
        return (np.arange(array.shape[1]) >= lengths[:, None]).astype(np.float32)

    logit_paddings = paddings(case.input_lengths, case.scores)
    return case.scores, logit_paddings, case.targets, paddings(case.target_lengths, case.targets)


def loss_of(case, **options):
    function = {"ctc": ctc_loss, "rnnt": rnnt_loss, "tdt": tdt_loss}[case.kind]
    return functools.partial(function, blank_id=case.blank, **options)


def with_gradient(function, weights=1.0):
    def both(logits, *others):
        loss, pull_back = jax.vjp(lambda x: function(x, *others), logits)
        return loss, pull_back(jnp.ones_like(loss) * jnp.asarray(weights, loss.dtype))[0]

    return both


def run(case, weights=1.0, **options):
    return jax.jit(with_gradient(loss_of(case, **options), weights))(*arrays_of(case))


def shuffle_padding(case):
    """The arrays with each sample's padded frames spread among the rest, and a way back."""
    logits, paddings, *labels = arrays_of(case)
    spread = np.random.default_rng(0).permuted(paddings, axis=1)
    places = (np.arange(len(logits))[:, None], np.argsort(spread, axis=1, kind="stable"))
    moved = np.empty_like(logits)
    moved[places] = logits
    moved[spread == 1] = np.nan
    return (moved, spread, *labels), places


@pytest.mark.parametrize("case", conformance.cases(from_logits=True), ids=str)
def test_conformance(case):
    weights = np.linspace(-1, 2, len(case.scores))
    no_alignment = 1e5 if case.kind == "ctc" else np.inf
    case.check(*run(case, weights), weights=weights, no_alignment=no_alignment)


# Paddings cannot express a bad length.
@pytest.mark.parametrize(
    "case", [c for c in conformance.bad_cases() if "length" not in c.error], ids=str
)
def test_bad_labels_are_refused_and_the_next_call_works(case):
    with pytest.raises(RUNTIME_ERRORS, match=f"labels: {case.error}"):
        jax.block_until_ready(run(case))
    CTC.check(loss_of(CTC)(*arrays_of(CTC)))


def changed(position, index, value, dtype=np.float32):
    array = arrays_of(CTC)[position].astype(dtype)
    array[index] = value
    return {position: array}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (changed(1, (2, 0), 0.5), ValueError, "logit_paddings: sample 2 has a value other"),
        (changed(3, (2, 0), 1), ValueError, "label_paddings: sample 2 must be zeros followed"),
        (changed(2, (2, 0), 1.5), ValueError, "labels: sample 2 .* not a whole number"),
        ({0: CTC.scores[0]}, ValueError, r"logits has shape \(21, 7\)"),
        ({0: CTC.scores.astype(int)}, TypeError, "logits has type int"),
        ({1: np.zeros((8, 20))}, ValueError, r"logit_paddings has shape \(8, 20\)"),
        ({2: CTC.targets[:7]}, ValueError, r"labels has shape \(7, 6\)"),
        ({3: np.zeros(8)}, ValueError, r"label_paddings has shape \(8,\)"),
        ({2: np.ma.masked_equal(CTC.targets, 1)}, ValueError, "labels is a masked array"),
    ],
)
def test_bad_arguments(changes, error, message):
    arrays = dict(enumerate(arrays_of(CTC))) | changes
    with pytest.raises(error, match=message) as raised:
        loss_of(CTC)(*arrays.values())
    assert all(isinstance(raised.value, kind) for kind in RUNTIME_ERRORS)


def test_signature_is_optax():
    def describe(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert describe(ctc_loss) == describe(optax.ctc_loss)


def test_agrees_with_optax_on_padding_in_mid_sequence():
    (logits, *others), _ = shuffle_padding(CTC)
    ours, stock = (
        with_gradient(functools.partial(function, blank_id=6))(np.nan_to_num(logits), *others)
        for function in (ctc_loss, optax.ctc_loss)
    )
    np.testing.assert_allclose(ours[0], stock[0], 1e-5)
    np.testing.assert_allclose(ours[1], stock[1], atol=5e-5)


@both_losses
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_score_types_with_padding_in_mid_sequence(case, dtype):
    case, weights = case.astype(dtype), np.linspace(-1, 2, 8)
    arrays, places = shuffle_padding(case)
    with jax.enable_x64(dtype == jnp.float64):
        loss, gradient = with_gradient(loss_of(case), weights)(*arrays)
    assert (loss.dtype, gradient.dtype) == (np.promote_types(dtype, np.float32), dtype)
    case.check(loss, np.asarray(gradient)[places], weights=weights)


def test_loss_scaling_keeps_small_float16_gradients():
    case = conformance.make_case("one frame", "ctc", [[[0, 0, -20]]], [[1]]).astype(np.float16)
    np.testing.assert_allclose(run(case, 2.0**15)[1], 2.0**15 * case.expected[1], 2.0**-10)


def test_padding_keeps_a_zero_gradient_under_an_infinite_scale():
    assert (np.asarray(run(CTC, np.inf)[1])[~CTC.used] == 0).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "float32"])
def test_label_and_padding_types(dtype):
    logits, logit_paddings, labels, label_paddings = arrays_of(CTC)
    labels = np.where(label_paddings, np.nan if dtype == "float32" else 99, labels).astype(dtype)
    CTC.check(
        loss_of(CTC)(logits, logit_paddings.astype(bool), labels, label_paddings.astype(dtype))
    )


def test_log_epsilon_may_be_traced():
    case = conformance.make_case("too short", "ctc", np.zeros((2, 2, 3)), [[1, 1], [1]])
    loss = jax.jit(lambda value: ctc_loss(*arrays_of(case), log_epsilon=value))(-77.0)
    case.check(loss, no_alignment=77)


@both_losses
def test_empty_batch(case):
    loss, gradient = with_gradient(loss_of(case))(*(array[:0] for array in arrays_of(case)))
    assert (loss.shape, gradient.shape) == ((0,), (0, *case.scores.shape[1:]))


def test_streaming_options():
    options = {"fastemit_lambda": 0.01, "delay_penalty": 0.003}
    RNNT.check(*run(RNNT, **options), expected=RNNT.run(reference, **options))


@both_losses
@pytest.mark.parametrize("gradient_outside", [False, True])
def test_nested_vmap(case, gradient_outside):
    arrays, places = shuffle_padding(case)
    arrays = [array.reshape(2, 2, 2, *array.shape[1:]) for array in arrays]
    if gradient_outside:
        function = with_gradient(jax.vmap(jax.vmap(loss_of(case))))
    else:
        function = jax.vmap(jax.vmap(with_gradient(loss_of(case))))
    loss, gradient = jax.jit(function)(*arrays)
    case.check(loss.ravel(), gradient.reshape(case.scores.shape)[places])


def test_vmap_over_some_arguments():
    logits, logit_paddings, labels, label_paddings = arrays_of(CTC)
    other = CTC.replace(targets=(labels + 1) % 6)
    function = jax.vmap(with_gradient(loss_of(CTC)), (None, None, 2, None))
    results = function(logits, logit_paddings, np.stack([labels, other.targets], 2), label_paddings)
    for case, loss, gradient in zip((CTC, other), *results):
        case.check(loss, gradient)


def test_jacobian_scan_and_checkpoint():
    logits, *others = arrays_of(CTC)
    loss = jax.checkpoint(lambda x: loss_of(CTC)(x, *others))

    def twice(x):
        return jax.lax.scan(lambda total, _: (total + loss(x) / 2, None), jnp.zeros(8), length=2)[0]

    CTC.check(twice(logits), np.einsum("nntc->ntc", jax.jacrev(twice)(logits)))


@both_losses
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_forward_mode_ignores_a_direction_in_padding(case, dtype):
    case = case.astype(dtype)
    logits, *others = arrays_of(case)
    direction = np.random.default_rng(0).standard_normal(logits.shape).astype(dtype)
    wanted = (case.expected[1] * direction.astype(float)).reshape(8, -1).sum(1)
    direction[~case.used] = np.nan
    loss, slopes = jax.jvp(lambda x: loss_of(case)(x, *others), (logits,), (direction,))
    case.check(loss)
    np.testing.assert_allclose(slopes, wanted, atol=2e-5)


@jax.enable_x64(True)
def test_second_derivative_in_every_order_of_modes():
    (logits, *others), _ = shuffle_padding(CTC.astype(np.float64))
    loss = jax.jit(lambda x: loss_of(CTC)(x, *others) ** 2)  # The square moves the scale too.
    check_grads(loss, (np.nan_to_num(logits),), order=2, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_hessian_is_that_of_optax(dtype, tolerance):
    logits, *others = arrays_of(conformance.random_case("ctc", 2, 6, 4, 2, ragged=True))

    def hessian(function, logits):
        return jax.jit(jax.hessian(lambda x: (function(x, *others) ** 2).mean() / 10))(logits)

    logits = logits.astype(dtype)
    ours, stock = hessian(ctc_loss, logits), hessian(optax.ctc_loss, logits.astype(np.float32))
    np.testing.assert_allclose(ours.astype(np.float32), stock, atol=tolerance)


def test_gradient_penalty_in_bfloat16():
    logits, *others = arrays_of(CTC.astype(jnp.bfloat16))
    first = jax.grad(lambda x: loss_of(CTC)(x, *others).sum())
    second = jax.jit(jax.grad(lambda x: (first(x) ** 2).sum()))
    wanted = second(logits.astype(np.float32))
    np.testing.assert_allclose(second(logits).astype(np.float32), wanted, atol=2e-2)


@pytest.mark.parametrize(("case", "order"), [(RNNT, 2), (CTC, 3)], ids=["rnnt", "ctc"])
def test_higher_derivatives_are_refused(case, order):
    logits, *others = arrays_of(case)

    def function(scale):
        return loss_of(case)(scale * logits, *others).sum()

    for _ in range(order):
        function = jax.grad(function)
    with pytest.raises(NotImplementedError, match=r"no (second|third) derivative"):
        function(1.0)


@both_losses
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_training_is_one_call_with_no_branch_or_callback(case, platform):
    """On a GPU, either would make the host wait."""
    traced = jax.jit(with_gradient(loss_of(case))).trace(*arrays_of(case))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["alignloss_loss"]
    assert not re.search(r"stablehlo\.(case|if|while)", text)


def export():
    """Both losses for any batch size. tests/stored keeps each release's."""

    def both(ctc, rnnt):
        return with_gradient(loss_of(CTC))(*ctc), with_gradient(loss_of(RNNT))(*rnnt)

    specs = jax.export.symbolic_args_specs((arrays_of(CTC), arrays_of(RNNT)), "n, ...")
    allowed = [jax.export.DisabledSafetyCheck.custom_call("alignloss_loss")]
    return jax.export.export(jax.jit(both), disabled_checks=allowed)(*specs).serialize()


@pytest.mark.parametrize("stored", [None, "v1", "v2"])
def test_exported_program_runs(stored):
    data = (conformance.STORED / stored / "jax.bin").read_bytes() if stored else export()
    ctc, rnnt = jax.export.deserialize(bytearray(data)).call(arrays_of(CTC), arrays_of(RNNT))
    CTC.check(*ctc)
    RNNT.check(*rnnt)


def test_the_third_release_s_program_runs():
    """It has TDT with its streaming options, and Keras's loss, whose labels may be the blank."""
    program = jax.export.deserialize(bytearray((conformance.STORED / "v3/jax.bin").read_bytes()))
    case = blank_labels.case(0, like_others=True)
    lengths = (case.scores, case.input_lengths, case.targets, case.target_lengths)
    tdt, keras = program.call(arrays_of(TDT), lengths)
    TDT.check(*tdt, expected=TDT.run(reference, **STREAMING))
    case.check(*keras)
