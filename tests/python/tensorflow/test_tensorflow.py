import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import conformance
from alignloss import reference
from alignloss.tensorflow import ctc_loss, ctc_loss_v1, rnnt_loss

CTC = conformance.random_case("ctc", 3, 21, 7, 6, ragged=True, blank=6)
RNNT = conformance.random_case("rnnt", 3, 9, 5, 4, ragged=True)
both_losses = pytest.mark.parametrize("case", [CTC, RNNT], ids=["ctc", "rnnt"])
InvalidArgument = tf.errors.InvalidArgumentError


def sparse(targets):
    values = np.concatenate([np.zeros(0, np.int32), *targets]).astype(np.int32)
    return tf.RaggedTensor.from_row_lengths(values, [len(row) for row in targets]).to_sparse()


def differentiate(function, scores, weights=1.0):
    scores = tf.constant(scores)
    with tf.GradientTape() as tape:
        tape.watch(scores)
        loss = function(scores)
    upstream = tf.constant(np.broadcast_to(weights, loss.shape), loss.dtype)
    return loss.numpy(), tape.gradient(loss, scores, upstream).numpy()


def loss_of(case, **options):
    """A function of labels, batch-major logits, label lengths and logit lengths."""
    options.update(blank_index=case.blank)
    if case.kind == "rnnt":
        return lambda *arrays: rnnt_loss(*arrays, **options)
    return lambda *arrays: ctc_loss(*arrays, logits_time_major=False, **options)


def run(case, function=None, weights=1.0):
    function = function or loss_of(case)
    lengths = (case.target_lengths, case.input_lengths)
    return differentiate(lambda x: function(case.targets, x, *lengths), case.scores, weights)


@pytest.mark.parametrize("case", conformance.cases(from_logits=True), ids=str)
def test_conformance(case):
    weights = np.linspace(-1, 2, len(case.scores))
    case.check(*run(case, weights=weights), weights=weights)


@pytest.mark.parametrize("case", conformance.cases(from_logits=True), ids=str)
def test_sparse_labels_give_what_dense_ones_do(case):
    def with_sparse_labels(_, logits, __, logit_length):
        return loss_of(case)(sparse(case.target_list), logits, None, logit_length)

    if case.kind == "ctc" and (case.target_lengths > case.input_lengths).any():
        with pytest.raises(InvalidArgument, match=r"Not enough time .* sample \d has \d+ labels"):
            run(case, with_sparse_labels)
    else:
        np.testing.assert_equal(run(case, with_sparse_labels), run(case))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("case", conformance.bad_cases(), ids=str)
def test_bad_input_is_refused_and_the_next_call_works(case, compiled):
    function = tf.function(loss_of(case), autograph=False) if compiled else None
    with pytest.raises(InvalidArgument, match=f"(labels|label_length|logit_length): {case.error}"):
        run(case, function)
    CTC.check(*run(CTC))


@pytest.mark.parametrize(
    ("ours", "stock"), [(ctc_loss, tf.nn.ctc_loss), (ctc_loss_v1, tf.compat.v1.nn.ctc_loss)]
)
def test_signatures_are_stock(ours, stock):
    def describe(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert describe(ours) == describe(stock)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("blank", [0, 3, -1])
def test_agrees_with_stock(blank, time_major, is_sparse):
    case = conformance.random_case("ctc", 3, 12, 7, 4, ragged=True, blank=blank % 7)
    labels = sparse(case.target_list) if is_sparse else case.targets.astype(np.int32)
    lengths = (None if is_sparse else case.target_lengths, case.input_lengths.astype(np.int32))
    scores = case.scores.swapaxes(0, 1) if time_major else case.scores
    ours, stock = (
        differentiate(lambda x, f=f: f(labels, x, *lengths, time_major, None, blank), scores)
        for f in (ctc_loss, tf.nn.ctc_loss)
    )
    np.testing.assert_allclose(ours[0], stock[0], 1e-5)
    np.testing.assert_allclose(ours[1], stock[1], atol=2e-5)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_v1_agrees_with_stock_under_every_flag(flags):
    _, _, ignore_longer, time_major = flags
    rng = np.random.default_rng(0)
    targets = [[0, 0, 1, 1, 1, 2], [2, 2, 2], [1], rng.integers(0, 3, 37), [1, 1, 0]]
    frames = [12, 3, 5, 70, 2 if ignore_longer else 4]
    scores = rng.standard_normal((70, 5, 4) if time_major else (5, 70, 4))
    ours, stock = (
        differentiate(lambda x, f=f: f(sparse(targets), x, frames, *flags), scores)
        for f in (ctc_loss_v1, tf.compat.v1.nn.ctc_loss)
    )
    # Stock gives a sample with no alignment the softmax as its gradient.
    stock[1].swapaxes(0, int(time_major))[np.isinf(stock[0])] = 0
    np.testing.assert_allclose(ours[0], stock[0], 1e-6)
    np.testing.assert_allclose(ours[1], stock[1], atol=1e-5)
    assert (ours[0][4] == 0) == ignore_longer


@pytest.mark.parametrize("target", [[], [0], [1, 1], [0, 1, 1, 0], [1, 1, 1, 1, 1]], ids=str)
def test_unmerged_lattice_against_every_path(target):
    scores = np.random.default_rng(1).standard_normal((5, 1, 3))
    paths = [p for p in itertools.product(range(3), repeat=5) if [c for c in p if c != 2] == target]

    def enumerated(logits):
        chosen = tf.one_hot(paths, 3, dtype=tf.float64) * tf.nn.log_softmax(logits[:, 0])
        return -tf.reduce_logsumexp(tf.reduce_sum(chosen, (1, 2)), keepdims=True)

    ours = differentiate(lambda x: ctc_loss_v1(sparse([target]), x, [5], False, False), scores)
    for got, wanted in zip(ours, differentiate(enumerated, scores)):
        np.testing.assert_allclose(got, wanted, atol=1e-10)


def test_v1_errors_use_its_own_argument_names():
    labels = sparse(CTC.target_list)
    with pytest.raises(InvalidArgument, match="sequence_length: sample 1 has length 22"):
        ctc_loss_v1(labels, CTC.scores, [21, 22, 21], time_major=False)
    with pytest.raises(InvalidArgument, match=r"sequence_length has shape \(\)"):
        ctc_loss_v1(labels, CTC.scores, 21, time_major=False)
    with pytest.raises(TypeError, match="labels must be a SparseTensor"):
        ctc_loss_v1(CTC.targets, CTC.scores, CTC.input_lengths)


def test_v1_runs_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        logits = tf.compat.v1.placeholder(tf.float32)
        labels = tf.compat.v1.sparse_placeholder(tf.int32)
        loss = ctc_loss_v1(labels, None, CTC.input_lengths, time_major=False, logits=logits)
        feed = {logits: CTC.scores, labels: session.run(sparse(CTC.target_list))}
        CTC.check(*session.run([loss, tf.gradients(loss, logits)[0]], feed))


@both_losses
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64], ids=lambda t: t.name)
def test_score_types(case, dtype):
    case = case.astype(dtype.as_numpy_dtype)
    loss, gradient = run(case)
    assert gradient.dtype == case.scores.dtype
    if case.kind == "ctc" and dtype.size == 2:
        np.testing.assert_array_equal(loss, case.expected[0].astype(case.scores.dtype))
        loss = case.expected[0]
    case.check(loss, gradient)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float16", "float32"])
def test_label_types(dtype):
    fields = ("targets", "input_lengths", "target_lengths")
    case = CTC.replace(**{field: getattr(CTC, field).astype(dtype) for field in fields})
    if "float" in dtype:
        case.targets[np.arange(6) >= CTC.target_lengths[:, None]] = np.nan
    CTC.check(*run(case))


@both_losses
def test_empty_batch(case):
    fields = ("scores", "targets", "input_lengths", "target_lengths")
    loss, gradient = run(case.replace(**{field: getattr(case, field)[:0] for field in fields}))
    assert (loss.shape, gradient.shape) == ((0,), (0, *case.scores.shape[1:]))


def test_streaming_options():
    case, options = RNNT.astype(np.float64), {"fastemit_lambda": 0.01, "delay_penalty": 0.003}
    case.check(*run(case, loss_of(case, **options)), expected=case.run(reference, **options))


@both_losses
@pytest.mark.parametrize("known_rank", [False, True])
def test_one_trace_serves_every_shape(case, known_rank):
    specs = [(2, tf.int64), (case.scores.ndim, tf.float32), (1, tf.int64), (1, tf.int64)]
    signature = [tf.TensorSpec([None] * rank if known_rank else None, t) for rank, t in specs]
    function = tf.function(loss_of(case), signature)
    assert function.get_concrete_function().output_shapes.as_list() == [None]
    for each in (case, conformance.random_case(case.kind, 5, 30, 11, 9, blank=case.blank)):
        each.check(*run(each, function))


def test_gradient_through_a_loop_and_a_jacobian():
    @tf.function
    def twice(*arrays):
        total = tf.zeros(3)
        for _ in tf.range(2):
            total += loss_of(CTC)(*arrays) / 2
        return total

    CTC.check(*run(CTC, twice))
    logits = tf.constant(CTC.scores)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = loss_of(CTC)(CTC.targets, logits, CTC.target_lengths, CTC.input_lengths)
    CTC.check(loss, np.einsum("nntc->ntc", tape.jacobian(loss, logits)))


def test_second_derivative_is_refused():
    logits = tf.constant(CTC.scores)
    with tf.GradientTape() as outer:
        outer.watch(logits)
        with tf.GradientTape() as inner:
            inner.watch(logits)
            loss = loss_of(CTC)(CTC.targets, logits, CTC.target_lengths, CTC.input_lengths)
        gradient = inner.gradient(loss, logits)
    with pytest.raises(LookupError, match="no second derivative"):
        outer.gradient(gradient, logits)


@both_losses
@pytest.mark.parametrize("nested", [False, True])
def test_jit_compile_names_the_cause(case, nested):
    inner = tf.function(loss_of(case)) if nested else loss_of(case)
    with pytest.raises(ValueError, match=r"XLA cannot compile\. Pass jit_compile=False"):
        run(case, tf.function(lambda *arrays: inner(*arrays), jit_compile=True))


def test_jit_compile_of_a_graph_traced_earlier_names_the_op():
    model = tf.saved_model.load(str(conformance.STORED / "v1/tensorflow"))
    compiled = tf.function(lambda *arrays: model.ctc(*arrays), jit_compile=True)
    with pytest.raises(InvalidArgument, match=r"unsupported op.*XLA_CPU_JIT: AlignlossCtcLoss"):
        compiled(CTC.targets, CTC.scores, CTC.target_lengths, CTC.input_lengths)


def test_keras_fit_learns():
    keras.utils.set_random_seed(0)
    labels = np.random.default_rng(0).integers(1, 5, (40, 3))
    frames = np.eye(5, dtype=np.float32)[np.insert(labels, [1, 2, 3], 0, axis=1)]

    def loss(labels, logits):
        lengths = (tf.fill(tf.shape(x)[:1], tf.shape(x)[1]) for x in (labels, logits))
        return ctc_loss(labels, logits, *lengths, logits_time_major=False)

    model = keras.Sequential([keras.Input((None, 5)), keras.layers.Dense(5)])
    model.compile(keras.optimizers.Adam(0.3), loss, jit_compile=False)
    history = model.fit(frames, labels, batch_size=16, epochs=12, verbose=0).history["loss"]
    assert history[-1] < 0.05 * history[0]

    model.compile("sgd", loss, jit_compile=True)
    with pytest.raises(ValueError, match="Pass jit_compile=False"):
        model.fit(frames, labels, verbose=0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": CTC.targets + 0.5}, InvalidArgument, r"labels: sample 0 .* not a whole number"),
        ({"labels": CTC.targets[0]}, InvalidArgument, r"labels has shape \(6,\)"),
        ({"labels": CTC.targets[:2]}, InvalidArgument, r"labels has shape \(2, 6\)"),
        ({"labels": [["a"]] * 3}, TypeError, "labels has type string"),
        ({"logit_length": [21, 21]}, InvalidArgument, r"logit_length has shape \(2,\)"),
        ({"label_length": 3}, InvalidArgument, r"label_length has shape \(\)"),
        ({"label_length": None}, ValueError, "label_length is None"),
        ({"logits": CTC.scores[0]}, ValueError, r"logits has shape \(21, 7\)"),
        ({"logits": CTC.scores.astype(int)}, TypeError, "logits has type int64"),
        ({"labels": np.ma.masked_equal(CTC.targets, 1)}, ValueError, "labels is a masked array"),
        ({"logits": np.ma.masked_less(CTC.scores, 0)}, ValueError, "logits is a masked array"),
        ({"blank_index": 7}, InvalidArgument, "blank is 7"),
        ({"labels": sparse([[1]] * 3), "blank_index": None}, ValueError, "blank_index must be"),
        ({"labels": sparse([[1]] * 4)}, InvalidArgument, r"\[3, 0\], which lies outside"),
        ({"labels": sparse([[1], [9]])}, InvalidArgument, "labels: sample 1 has label 9"),
        (
            {"labels": tf.SparseTensor([[1, 0], [0, 0]], [1, 2], [3, 1])},
            InvalidArgument,
            r"\[0, 0\] out of order",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {
        "labels": CTC.targets,
        "logits": CTC.scores,
        "label_length": CTC.target_lengths,
        "logit_length": CTC.input_lengths,
        "blank_index": 6,
    }
    with pytest.raises(error, match=message) as raised:
        ctc_loss(**arguments | changes, logits_time_major=False)
    assert isinstance(raised.value, InvalidArgument)
    assert isinstance(raised.value, ValueError)


def test_an_error_keeps_both_types_through_autograph():
    with pytest.raises(ValueError, match=r"logits has shape \(21, 7\)") as raised:
        tf.function(loss_of(CTC))(CTC.targets, CTC.scores[0], [1] * 3, [1] * 3)
    assert isinstance(raised.value, InvalidArgument)


def export(folder):
    """Saves a model that holds every op. tests/stored keeps each release's."""

    def signature(rank):
        labels, lengths = tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None], tf.int64)
        return labels, tf.TensorSpec([None] * rank), lengths, lengths

    def v1(labels, logits, label_length, logit_length):
        labels = tf.RaggedTensor.from_tensor(labels, label_length).to_sparse()
        return ctc_loss_v1(labels, logits, logit_length, time_major=False)

    def with_gradient(function):
        def both(labels, logits, label_length, logit_length):
            loss = function(labels, logits, label_length, logit_length)
            return loss, tf.gradients(loss, logits)[0]

        return both

    model = tf.Module()
    model.ctc = tf.function(loss_of(CTC), signature(3))
    model.ctc_v1_with_gradient = tf.function(with_gradient(v1), signature(3))
    model.rnnt_with_gradient = tf.function(with_gradient(loss_of(RNNT)), signature(4))
    tf.saved_model.save(model, str(folder))


def check_exported(folder):
    model = tf.saved_model.load(str(folder))
    CTC.check(*run(CTC, model.ctc))
    for case, function in ((CTC, model.ctc_v1_with_gradient), (RNNT, model.rnnt_with_gradient)):
        case.check(*function(case.targets, case.scores, case.target_lengths, case.input_lengths))


def test_saved_model_loads_in_a_new_process(tmp_path):
    export(tmp_path)
    program = f"import test_tensorflow; test_tensorflow.check_exported({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_saved_model_loads(version):
    check_exported(conformance.STORED / version / "tensorflow")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_lengths_that_are_shares_are_refused(is_sparse):
    labels = tf.sparse.from_dense([[1, 2]]) if is_sparse else [[1, 2]]
    with pytest.raises(ValueError, match=r"logit_length is floating point .* relative lengths"):
        ctc_loss(labels, tf.zeros((5, 1, 3)), [2], [1.0], blank_index=0)
