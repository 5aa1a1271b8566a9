"""Batches on four CPU devices, which test_jax.py asks for."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import conformance
from alignloss import _binding
from alignloss.jax import _derivatives, _handler, _sharding
from test_jax import (
    CTC,
    RUNTIME_ERRORS,
    arrays_of,
    both_losses,
    loss_of,
    shuffle_padding,
    with_gradient,
)


def sent_types(compiled):
    """The element types in the program's collectives."""
    pattern = r" = (.*) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective)[\w-]*\("
    return set(re.findall(r"(\w+)\[", " ".join(re.findall(pattern, compiled.as_text()))))


def square_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


def split_inside(function, axes):
    """Only this way does JAX split a batch that is no multiple of the devices."""
    sharding = NamedSharding(square_mesh(), PartitionSpec(axes))
    return jax.jit(lambda *arrays: function(*jax.lax.with_sharding_constraint(arrays, sharding)))


def training_step(case):
    """With collectives that need the loss, and with others that may run beside it."""

    def mean_loss(scale, logits, *others):
        return loss_of(case)(scale * logits, *others).sum() / (1 - others[2]).sum()

    return lambda *arrays: (jax.grad(mean_loss)(1.0, *arrays), (arrays[0] ** 2).max())


def with_label(case, sample, label):
    targets = case.targets.copy()
    targets[sample, 0] = label
    return arrays_of(case.replace(targets=targets))


@both_losses
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_shard_map_needs_no_communication(case, dtype):
    case = case.astype(dtype)
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("batch",)), PartitionSpec("batch")
    arrays, places = shuffle_padding(case)
    arrays = jax.device_put(arrays, NamedSharding(mesh, spec))
    sharded = jax.shard_map(loss_of(case), mesh=mesh, in_specs=spec, out_specs=spec)
    compiled = jax.jit(with_gradient(sharded)).lower(*arrays).compile()
    assert "alignloss_loss" in compiled.as_text()
    assert not sent_types(compiled)
    loss, gradient = compiled(*arrays)
    assert [len(shard.data) for shard in gradient.addressable_shards] == [2] * 4
    case.check(loss, np.asarray(gradient)[places])


def test_shard_map_over_the_labels_alone():
    case = CTC.replace(scores=np.tile(CTC.scores[:2], (4, 1, 1)), input_lengths=np.full(8, 21))
    logits, logit_paddings, *labels = arrays_of(case)
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("batch",)), PartitionSpec("batch")
    specs = (PartitionSpec(), PartitionSpec(), spec, spec)
    sharded = jax.shard_map(loss_of(case), mesh=mesh, in_specs=specs, out_specs=spec)
    loss, gradient = jax.jit(with_gradient(sharded))(logits[:2], logit_paddings[:2], *labels)
    case.check(loss)
    np.testing.assert_allclose(gradient, case.expected[1].reshape(4, 2, 21, 7).sum(0), atol=2e-5)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@both_losses
def test_a_sharded_batch_stays_sharded_under_plain_jit(axis_type, dtype, case):
    case = case.astype(dtype)
    arrays, places = shuffle_padding(case)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), (axis_type,))):
        arrays = jax.device_put(arrays, PartitionSpec("batch"))
        compiled = jax.jit(with_gradient(loss_of(case))).lower(*arrays).compile()
        assert sent_types(compiled) == {"s32"}  # Whether a sample is bad, and if so the labels.
        loss, gradient = compiled(*arrays)
        case.check(loss_of(case)(*arrays))
    assert [len(shard.data) for shard in gradient.addressable_shards] == [2] * 4
    case.check(loss, np.asarray(gradient)[places])


@pytest.mark.parametrize(
    "spec", [("data", None, "model"), (("data", "model"),), (None, None, "model"), ()]
)
def test_other_axes_may_be_sharded_too(spec):
    case = conformance.random_case("ctc", 8, 20, 6, 4, ragged=True)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    logits, *others = arrays_of(case)
    logits = jax.device_put(logits, NamedSharding(mesh, PartitionSpec(*spec)))
    case.check(*jax.jit(with_gradient(loss_of(case)))(logits, *others))
    case.check(jax.jit(jax.vmap(loss_of(case), (0, None, None, None)))(logits[None], *others)[0])


def test_a_program_for_several_devices_can_be_exported():
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    arrays = jax.device_put(arrays_of(CTC), NamedSharding(mesh, PartitionSpec("batch")))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("alignloss_loss")]
    exported = jax.export.export(jax.jit(loss_of(CTC)), disabled_checks=allowed)(*arrays)
    CTC.check(jax.export.deserialize(exported.serialize()).call(*arrays))


def test_gpus_send_nothing():
    """There a bad sample gives NaN, so no device needs to learn of it."""
    loss = _handler.Loss(_binding.CTC, ("N", "T", "C"), 0)
    compute = functools.partial(_derivatives._unflattened, _handler.on_cuda, loss=loss)
    lengths = np.ones(8, np.int32)
    arrays = (CTC.scores, CTC.targets, lengths, lengths, np.ones((8, 21), bool))
    arrays = jax.device_put(arrays, NamedSharding(square_mesh(), PartitionSpec("data")))
    assert not sent_types(jax.jit(_sharding.by_sample(compute, None)).lower(*arrays).compile())


@pytest.mark.parametrize("kind", ["ctc", "rnnt"])
@pytest.mark.parametrize(("samples", "axes"), [(6, ("data", "model")), (3, "model"), (1, "data")])
def test_a_batch_that_is_no_multiple_of_the_devices(kind, samples, axes):
    case = conformance.random_case(kind, samples, 9, 5, 3, ragged=True)
    arrays, places = shuffle_padding(case)
    loss, gradient = split_inside(with_gradient(loss_of(case)), axes)(*arrays)
    case.check(loss, np.asarray(gradient)[places])


@pytest.mark.parametrize(
    ("kind", "samples", "axes"),
    [("ctc", 6, ("data", "model")), ("rnnt", 8, "model"), ("ctc", 7, None)],
)
def test_all_devices_raise_for_a_bad_label_and_name_it_in_the_whole_batch(kind, samples, axes):
    case = conformance.random_case(kind, samples, 9, 5, 3)
    step = split_inside(training_step(case), axes)
    expected = jax.jit(training_step(case))(*arrays_of(case))
    for label in [0, 99] * 20:  # A device that is left waiting is a matter of timing.
        with pytest.raises(RUNTIME_ERRORS, match=f"labels: sample 5 has label {label} at"):
            jax.block_until_ready(step(*with_label(case, 5, label)))
    np.testing.assert_allclose(step(*arrays_of(case)), expected, 1e-5)


def test_nan_logits_on_one_device_are_no_error():
    logits, *others = arrays_of(CTC)
    logits = logits.copy()
    logits[5] = np.nan
    loss = split_inside(loss_of(CTC), "data")(logits, *others)
    np.testing.assert_allclose(loss, np.where(np.arange(8) == 5, np.nan, CTC.expected[0]), 1e-6)


def test_under_shard_map_a_bad_label_gives_nan_and_a_warning(capfd):
    """A device may be alone in its branch there, so it cannot ask the others to raise."""

    def step(*arrays):
        loss, gradient = with_gradient(loss_of(CTC))(*arrays)
        return loss, gradient, jax.lax.psum(loss.sum(), "data")

    specs = (PartitionSpec("data"), PartitionSpec("data"), PartitionSpec())
    sharded = jax.shard_map(step, mesh=square_mesh(), in_specs=specs[0], out_specs=specs)
    loss, gradient, total = jax.jit(sharded)(*with_label(CTC, 5, 99))
    assert np.isnan(total) and np.isnan(loss[4:]).all() and np.isnan(gradient[4:]).all()
    np.testing.assert_allclose(loss[:4], CTC.expected[0][:4], 1e-6)
    assert "among one device's samples, labels: sample 1 has label 99" in capfd.readouterr().err


def test_so_it_does_under_pmap_and_in_an_exported_program(capfd):
    arrays = with_label(CTC, 5, 99)
    mapped = jax.pmap(lambda *x: jax.lax.psum(loss_of(CTC)(*x), "i"), "i")
    assert np.isnan(mapped(*(x.reshape(4, 2, *x.shape[1:]) for x in arrays))).all()
    assert "labels: sample 1 has label 99" in capfd.readouterr().err
    arrays = jax.device_put(arrays, NamedSharding(square_mesh(), PartitionSpec("data")))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("alignloss_loss")]
    exported = jax.export.export(jax.jit(training_step(CTC)), disabled_checks=allowed)(*arrays)
    assert np.isnan(exported.call(*arrays)[0])
    assert "labels: sample 5 has label 99" in capfd.readouterr().err


def test_a_second_derivative_leaves_no_device_waiting():
    def curvature(logits, *others):
        gradient = jax.grad(lambda x: loss_of(CTC)(x, *others).sum())
        return jax.jvp(gradient, (logits,), (logits,))[1].sum()

    step = split_inside(curvature, "data")
    with pytest.raises(RUNTIME_ERRORS, match="labels: sample 5 has label 99"):
        step(*with_label(CTC, 5, 99)).block_until_ready()
    jax._src.dispatch.runtime_tokens.clear()  # JAX would print a callback's failure again at exit.


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("place", "spec"), [(0, [("data", "model")]), (0, ["data", None, "model"]), (2, ["model"])]
)
def test_one_array_alone_may_be_sharded_on_an_explicit_mesh(place, spec, dtype):
    case = conformance.random_case("ctc", 8, 9, 6, 3).astype(dtype)
    arrays, bad = list(arrays_of(case)), list(with_label(case, 5, 99))
    with jax.set_mesh(square_mesh(AxisType.Explicit)):
        for group in (arrays, bad):
            group[place] = jax.device_put(group[place], PartitionSpec(*spec))
        loss, gradient = jax.jit(with_gradient(loss_of(case)))(*arrays)
        with pytest.raises(ValueError, match="labels: sample 5 has label 99"):
            loss_of(case)(*bad)
    assert jax.typeof(loss).sharding.spec == PartitionSpec(spec[0])
    case.check(loss, gradient)


@pytest.mark.parametrize("outer", [None, "model"])
def test_vmap_on_an_explicit_mesh(outer):
    logits, *others = arrays_of(CTC)
    with jax.set_mesh(square_mesh(AxisType.Explicit)):
        stack = jax.device_put(np.stack([logits] * 2), PartitionSpec(outer, "data"))
        mapped = jax.vmap(loss_of(CTC), (0, None, None, None))
        results = jax.jit(with_gradient(mapped))(stack, *others)
    for loss, gradient in zip(*map(np.asarray, results)):
        CTC.check(loss, gradient)


def test_calls_outside_jit_leave_the_sharding_whole():
    arrays = jax.device_put(arrays_of(CTC), NamedSharding(square_mesh(), PartitionSpec("data")))
    for _ in range(5):
        CTC.check(loss := loss_of(CTC)(*arrays))
        assert len(loss.devices()) == 4
