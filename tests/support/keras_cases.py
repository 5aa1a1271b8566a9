"""alignloss.keras on the backend that has been chosen. Each backend's test file runs all of it."""

import inspect
import subprocess
import sys

import keras
import numpy as np
import pytest

import blank_labels
import conformance
from alignloss.keras import CTC, _fallback, ctc_loss

CASE = conformance.random_case("ctc", 3, 12, 7, 4, ragged=True)
ARRAYS = (CASE.targets, CASE.scores, CASE.target_lengths, CASE.input_lengths)
as_numpy = keras.ops.convert_to_numpy
# Ours warns where it hands over to Keras's own.
pytestmark = pytest.mark.filterwarnings("error:Keras's own CTC loss")


def words(count=16):
    """Frames that spell their labels, which are padded with 0."""
    labels = np.random.default_rng(0).integers(1, 5, (count, 3))
    labels[::2, 2] = 0
    return np.eye(5, dtype=np.float32)[np.insert(labels, [1, 2, 3], 0, axis=1)], labels


def reader(loss, **settings):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 5)), keras.layers.Dense(5)])
    model.compile(keras.optimizers.SGD(0.5), loss, **settings)
    return model


def history(model):
    return model.fit(*words(), epochs=4, shuffle=False, verbose=0).history["loss"]


def test_signatures_are_stock():
    def describe(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert describe(ctc_loss) == describe(keras.ops.ctc_loss)
    assert describe(CTC) == describe(keras.losses.CTC)


@pytest.mark.parametrize(("blank", "dtype"), [(0, "float32"), (3, "float16"), (-1, "float32")])
def test_function(blank, dtype):
    case = conformance.random_case("ctc", 3, 12, 7, 4, ragged=True, blank=blank % 7).astype(dtype)
    loss = ctc_loss(case.targets, case.scores, case.target_lengths, case.input_lengths, blank)
    assert as_numpy(loss).dtype == np.float32
    case.check(as_numpy(loss))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", None])
def test_class_agrees_with_stock(reduction):
    frames, labels = words()
    labels[0] = 0
    ours, stock = (
        as_numpy(kind(reduction)(labels, frames, np.linspace(0, 1, 16)))
        for kind in (CTC, keras.losses.CTC)
    )
    assert ours.shape == stock.shape
    np.testing.assert_allclose(ours, stock, 1e-5)


def test_fit_takes_the_steps_of_stock_then_saves_and_reloads(tmp_path):
    model = reader(CTC(name="letters"))
    losses = history(model)
    np.testing.assert_allclose(losses, history(reader(keras.losses.CTC())), 1e-4)
    assert losses[-1] < 0.8 * losses[0]

    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(reloaded.loss), reloaded.loss.name) == (CTC, "letters")
    np.testing.assert_allclose(history(reloaded), history(model), 1e-6)


def test_function_in_a_functional_model_saves_and_reloads(tmp_path):
    inputs = [keras.Input(array.shape[1:], dtype=array.dtype.name) for array in ARRAYS]
    model = keras.Model(inputs, ctc_loss(*inputs))
    assert model.output.shape == (None,)
    model.save(tmp_path / "model.keras")
    CASE.check(keras.saving.load_model(tmp_path / "model.keras").predict(ARRAYS, verbose=0))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, CASE.targets + 7, "sample 0 has label"),
        (0, np.ma.masked_equal(CASE.targets, 1), "target is a masked array"),
        (3, np.ones(3, np.float32), "relative lengths"),
        (2, np.array([1, -1, 1]), "sample 1 has"),
        (3, np.array([12, 13, 12]), "sample 1 has length 13"),
    ],
)
def test_bad_arguments(position, value, message):
    with pytest.raises(ValueError, match=message):
        ctc_loss(*ARRAYS[:position], value, *ARRAYS[position + 1 :])


def test_class_names_a_wrong_rank():
    with pytest.raises(ValueError, match=r"y_pred has shape \(12, 7\), but must be \(N, T, C\)"):
        CTC()(CASE.targets, CASE.scores[0])


def loss_and_gradient(function, scores):
    """By the backend's own differentiation."""
    scores = keras.ops.convert_to_tensor(scores)
    if keras.config.backend() == "torch":
        loss = function(scores.requires_grad_())
        loss.sum().backward()
        return as_numpy(loss), as_numpy(scores.grad)
    if keras.config.backend() == "jax":
        import jax

        loss, pull_back = jax.vjp(function, scores)
        return as_numpy(loss), as_numpy(pull_back(keras.ops.ones_like(loss))[0])
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(scores)
        loss = function(scores)
    return as_numpy(loss), as_numpy(tape.gradient(loss, scores))


@pytest.mark.filterwarnings("ignore:alignloss")
def test_a_label_may_be_the_blank_as_in_stock():
    case = blank_labels.case(0, like_others=True)
    lengths = (case.target_lengths, case.input_lengths)
    case.check(*loss_and_gradient(lambda x: ctc_loss(case.targets, x, *lengths), case.scores))
    case.check(as_numpy(keras.ops.ctc_loss(case.targets, case.scores, *lengths)))


BLANK_LABEL = """
import numpy as np, keras
from alignloss.keras import CTC
logits = (np.arange(24).reshape((2, 4, 3)).astype("float32") - 12) / 100
for _ in range(3):
    loss = CTC()(np.array([[1, 2, 1, 0], [1, 2, 0, 2]]), logits)
assert abs(float(loss) - 2.448645) < 1e-5, loss
"""


def test_the_example_of_keras_gives_its_loss_and_one_warning():
    result = subprocess.run([sys.executable, "-c", BLANK_LABEL], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("sample 1 has label 0 at position 2, which is the blank") == 1


@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_half_precision_does_not_round_labels(dtype):
    labels = np.array([[257, 2049]])
    logits = 20 * np.eye(2050, dtype=np.float32)[labels]
    loss = CTC(dtype=dtype)(labels, logits)
    assert keras.backend.standardize_dtype(loss.dtype) == dtype.removeprefix("mixed_")
    assert float(loss) < 1e-3


@pytest.mark.parametrize("case", conformance.cases("ctc", from_logits=True)[-12:], ids=str)
def test_the_fallback_has_our_meaning(case):
    check_fallback(
        case, lambda *arrays: _fallback.ctc_loss(*arrays, case.blank, no_alignment=np.inf)
    )


def check_fallback(case, function):
    labels, *lengths = map(
        keras.ops.convert_to_tensor, (case.targets, case.target_lengths, case.input_lengths)
    )
    loss, gradient = loss_and_gradient(lambda x: function(labels, x, *lengths), case.scores)
    is_number = ~np.isnan(case.expected[0])
    np.testing.assert_allclose(loss, case.expected[0], 1e-4, 1e-4)
    np.testing.assert_allclose(gradient[is_number], case.expected[1][is_number], atol=2e-4)


@pytest.mark.parametrize(
    "case", [x for x in conformance.bad_cases("ctc") if "blank" not in x.name][-6:], ids=str
)
def test_the_fallback_gives_nan_for_a_bad_label_or_length(case):
    arrays = (case.targets, case.scores, case.target_lengths, case.input_lengths)
    loss = _fallback.ctc_loss(*map(keras.ops.convert_to_tensor, arrays), 0, no_alignment=np.inf)
    assert np.isnan(as_numpy(loss)).tolist() == [False, True, False]


def test_stored_models_load():
    compiled = keras.saving.load_model(conformance.STORED / "v2/compiled.keras")
    assert (type(compiled.loss), compiled.loss.name) == (CTC, "letters")
    expected = float(keras.losses.CTC()(*words()[::-1]))
    assert compiled.evaluate(*words(), verbose=0) == pytest.approx(expected, 1e-5)
    functional = keras.saving.load_model(conformance.STORED / "v2/functional.keras")
    CASE.check(functional.predict(ARRAYS, verbose=0))
