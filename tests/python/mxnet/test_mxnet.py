import re
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest

import alignloss
import alignloss.mxnet
import blank_labels
import conformance
from conformance import random_case

NAMES = ["CTCLoss", "ctc_loss", "contrib.CTCLoss", "contrib.ctc_loss"]
CASE = random_case("ctc", 4, 25, 9, 6, ragged=True)
LAST = random_case("ctc", 4, 25, 9, 6, ragged=True, blank=8)


@pytest.fixture(autouse=True)
def installed():
    alignloss.mxnet.install()
    yield
    alignloss.mxnet.uninstall()


def find(module, name):
    return getattr(module.contrib if "." in name else module, name.split(".")[-1])


def array(values, dtype=None):
    return mx.nd.array(values, dtype=dtype or values.dtype)


def arguments(case, data_lengths=True, label_lengths=True, label_type=np.float32):
    """The operator's inputs and options for a case whose blank is first or last."""
    labels = case.targets.copy()
    if not label_lengths:
        labels[np.arange(labels.shape[1]) >= case.target_lengths[:, None]] = -(case.blank != 0)
    if labels.shape[1] == 0:  # To MXNet a size of 0 means unknown.
        labels = np.zeros((len(labels), 1))
    inputs = {"data": array(case.scores.swapaxes(0, 1)), "label": array(labels, label_type)}
    if data_lengths:
        inputs["data_lengths"] = array(case.input_lengths, label_type)
    if label_lengths:
        inputs["label_lengths"] = array(case.target_lengths, label_type)
    options = {
        "use_data_lengths": data_lengths,
        "use_label_lengths": label_lengths,
        "blank_label": "last" if case.blank else "first",
    }
    return inputs, options


def run_nd(case, name="ctc_loss", weights=None, **form):
    inputs, options = arguments(case, **form)
    inputs["data"].attach_grad()
    inputs["data"].grad[:] = np.nan
    with mx.autograd.record():
        loss = find(mx.nd, name)(*inputs.values(), **options)
    loss.backward(None if weights is None else array(weights, loss.dtype))
    return loss.asnumpy(), inputs["data"].grad.asnumpy().swapaxes(0, 1)


def bind(case, name="ctc_loss", grad_req="write", **form):
    inputs, options = arguments(case, **form)
    symbol = find(mx.sym, name)(**{key: mx.sym.var(key) for key in inputs}, **options)
    gradients = {key: mx.nd.ones_like(value) for key, value in inputs.items()}
    return symbol.bind(mx.cpu(), inputs, gradients, grad_req)


def run_executor(executor, is_train=True):
    (loss,) = executor.forward(is_train=is_train)
    executor.backward(mx.nd.ones_like(loss))
    return loss.asnumpy(), executor.grad_dict["data"].asnumpy().swapaxes(0, 1)


def run_sym(case, name="ctc_loss", **form):
    return run_executor(bind(case, name, **form))


def with_blank_first(case):
    def roll(values):
        return np.roll(values, -case.blank, axis=-1)

    return case.replace(
        scores=roll(case.scores),
        targets=(case.targets - case.blank) % case.scores.shape[-1],
        blank=0,
        recorded=case.recorded and (case.recorded[0], roll(case.recorded[1])),
    )


@pytest.mark.parametrize("run", [run_nd, run_sym])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("blank", ["first", "last"])
@pytest.mark.parametrize("label_lengths", [False, True])
@pytest.mark.parametrize("data_lengths", [False, True])
def test_tensorflow_fixture(run, name, blank, label_lengths, data_lengths):
    case = conformance.tensorflow_fixture()
    case = with_blank_first(case) if blank == "first" else case
    case.check(*run(case, name, data_lengths=data_lengths, label_lengths=label_lengths))


@pytest.mark.parametrize("label_lengths", [False, True])
@pytest.mark.parametrize("case", conformance.cases("ctc", from_logits=True), ids=str)
def test_conformance(case, label_lengths):
    case = case if case.blank in (0, case.scores.shape[-1] - 1) else with_blank_first(case)
    case.check(*run_nd(case, label_lengths=label_lengths))


@pytest.mark.parametrize("head_gradient", [1, np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("zero_infinity", "cost"), [(False, np.inf), (True, 0)])
def test_no_alignment_has_no_gradient(zero_infinity, cost, dtype, head_gradient):
    alignloss.mxnet.install(zero_infinity=zero_infinity)
    case = CASE.replace(input_lengths=np.array([25, 2, 25, 25])).astype(dtype)
    loss, gradient = run_nd(case, weights=np.array([1, head_gradient, 1, 1]))
    assert loss[1] == cost and (loss[[0, 2, 3]] > 0).all() and np.isfinite(loss[[0, 2, 3]]).all()
    assert (gradient[1] == 0).all() and np.isfinite(gradient).all()


@pytest.mark.parametrize("shares", [[1, 1, 1, 1], [1, 0.8, 0.6, 0.9]])
def test_lengths_that_are_shares_are_refused(shares):
    with pytest.raises(ValueError, match=r"data_lengths is floating point .* relative lengths"):
        run_nd(CASE.replace(input_lengths=np.array(shares)))


@pytest.mark.parametrize("run", [run_nd, run_sym])
@pytest.mark.parametrize("case", conformance.bad_cases("ctc"), ids=str)
def test_bad_input_is_a_value_error_and_the_next_call_works(case, run):
    alignloss.mxnet.install(strict=case not in blank_labels.BAD_CASES)
    with pytest.raises(ValueError, match=f"(label|label_lengths|data_lengths): {case.error}"):
        run(case)
    for _ in range(8):  # MXNet takes its workspaces in turn.
        CASE.check(*run(CASE))


@pytest.mark.parametrize(
    ("frames", "labels", "data_lengths", "label_lengths"),
    [
        (20, [[1, 0, -1, -1], [2, 1, 1, -1]], None, None),
        (20, [[2, 1, 2, 2], [3, 2, 2, 2]], None, [2, 3]),
        (25, [[2, 1, -1, -1], [3, 2, 2, -1]], [20, 20], None),
        (25, [[2, 1, 3, 3], [3, 2, 2, 3]], [20, 20], [2, 3]),
    ],
)
def test_the_figures_of_gluon_s_own_test(frames, labels, data_lengths, label_lengths):
    """From MXNet's tests/python/unittest/test_loss.py. Class 3 is the blank."""
    integers = (values and mx.nd.array(values) for values in (labels, data_lengths, label_lengths))
    loss = mx.gluon.loss.CTCLoss()(mx.nd.ones((2, frames, 4)), *integers)
    np.testing.assert_allclose(loss.asnumpy(), [18.82820702, 16.50581741], 1e-6)


@pytest.mark.parametrize("run", [run_nd, run_sym])
@pytest.mark.parametrize("blank", [0, 3])
def test_a_blank_label_gets_stock_s_loss_and_its_true_derivative(blank, run):
    case = blank_labels.case(blank)
    case.check(*run(case))
    alignloss.mxnet.uninstall()
    case.check(run(case)[0])


def test_blank_labels_in_long_targets_get_stock_s_loss():
    case = random_case("ctc", 4, 200, 5, 70, ragged=True)
    case.input_lengths[:] = 200
    case.targets[:, ::3] = 0
    ours = run_nd(case)[0]
    alignloss.mxnet.uninstall()
    np.testing.assert_allclose(ours, run_nd(case)[0], 1e-5)


def test_strict_lasts_until_the_next_install():
    case = blank_labels.case(3)
    alignloss.mxnet.install(strict=True)
    with pytest.raises(ValueError, match="sample 0 has label 3 at position 0, which is the blank"):
        run_nd(case)
    alignloss.mxnet.install()
    case.check(*run_nd(case))


def test_blank_labels_get_one_warning():
    program = (
        "import sys, mxnet as mx, alignloss.mxnet as ours; ours.install()\n"
        "for first in (1, 3, 3):\n"
        "    mx.gluon.loss.CTCLoss()(mx.nd.ones((1, 9, 4)), mx.nd.array([[first, 2]])).asnumpy()\n"
        "    print('step', file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(rf"^step\n{blank_labels.WARNING}.*strict.*\nstep\nstep$", result.stderr, re.M)
    assert result.stderr.count("alignloss: warning") == 1


def test_bad_types_and_values_are_named():
    inputs, options = arguments(CASE)
    inputs["label"][2, 0] = np.nan
    with pytest.raises(ValueError, match="label: sample 2 has the value nan"):
        mx.nd.ctc_loss(**inputs, **options).wait_to_read()
    with pytest.raises(ValueError, match="data has type int"):
        mx.nd.ctc_loss(inputs["data"].astype("int32"), mx.nd.ones((4, 1))).wait_to_read()


@pytest.mark.parametrize("label_type", ["float16", "float64", "int8", "uint8", "int32", "int64"])
def test_label_types(label_type):
    CASE.check(*run_nd(CASE, label_type=label_type))


def test_float_labels_and_lengths_are_rounded_and_padding_is_not_read():
    noisy = CASE.replace(targets=CASE.targets + 0.3, input_lengths=CASE.input_lengths - 0.4)
    noisy.targets[np.arange(6) >= CASE.target_lengths[:, None]] = np.nan
    CASE.check(*run_nd(noisy))


@pytest.mark.parametrize("text", ["True", "true", "1", 1])
def test_booleans_in_any_spelling(text):
    inputs, _ = arguments(CASE, data_lengths=False)
    loss = mx.nd.ctc_loss(*inputs.values(), use_data_lengths="false", use_label_lengths=text)
    CASE.replace(input_lengths=np.full(4, 25)).check(loss.asnumpy())


def test_float64():
    case, weights = CASE.astype(np.float64), np.array([0.5, -2, 0, 1])
    case.check(*run_nd(case, weights=weights), weights=weights)


def test_float16_adds_only_rounding():
    case = CASE.astype(np.float16)
    loss, gradient = run_nd(case)
    assert loss.dtype == gradient.dtype == np.float16
    np.testing.assert_allclose(loss, case.expected[0], rtol=2.0**-11)
    case.check(case.expected[0], gradient)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_grad_req_add(dtype):
    case = CASE.astype(dtype)
    executor = bind(case, grad_req="add")
    run_executor(executor)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        run_executor(executor)[1], 1 + 2 * case.run(alignloss)[1], atol=tolerance
    )
    assert (executor.grad_dict["label"].asnumpy() == 1).all()


def test_grad_req_write_gives_labels_a_zero_gradient():
    executor = bind(CASE)
    CASE.check(*run_executor(executor))
    for name in ("label", "data_lengths", "label_lengths"):
        assert not executor.grad_dict[name].asnumpy().any()


def test_grad_req_null():
    CASE.check(bind(CASE, grad_req="null").forward()[0].asnumpy())
    loss, gradient = run_executor(bind(CASE, grad_req={"data": "null", "label": "write"}))
    CASE.check(loss)
    assert (gradient == 1).all()


def test_backward_after_a_forward_pass_in_predict_mode():
    CASE.check(*run_executor(bind(CASE), is_train=False))


@pytest.mark.parametrize("mode", ["plain", "hybridized", "static"])
@pytest.mark.parametrize("layout", ["NTC", "TNC"])
@pytest.mark.parametrize("label_layout", ["NT", "TN"])
@pytest.mark.parametrize("lengths", ["", "data", "data label"])
def test_gluon(mode, layout, label_layout, lengths):
    case = LAST if "data" in lengths else LAST.replace(input_lengths=np.full(4, 25))
    inputs, _ = arguments(case, "data" in lengths, "label" in lengths)
    data = inputs["data"] if layout == "TNC" else inputs["data"].swapaxes(0, 1)
    label = inputs["label"] if label_layout == "NT" else inputs["label"].T
    weights = np.float32([1, 0.5, 0, 2])
    block = mx.gluon.loss.CTCLoss(layout, label_layout, weight=0.5)
    block.hybridize(mode != "plain", static_alloc=mode == "static", static_shape=mode == "static")
    data.attach_grad()
    ours = case.run(alignloss)
    for _ in range(2):  # A static graph reuses its memory.
        with mx.autograd.record():
            loss = block(
                data, label, inputs.get("data_lengths"), inputs.get("label_lengths"), array(weights)
            )
        loss.backward()
        gradient = data.grad.asnumpy() if layout == "NTC" else data.grad.asnumpy().swapaxes(0, 1)
        np.testing.assert_array_equal(loss.asnumpy(), ours[0] * weights / 2)
        np.testing.assert_array_equal(gradient, ours[1] * weights[:, None, None] / 2)


@pytest.mark.parametrize("run", [run_nd, run_sym])
@pytest.mark.parametrize("name", NAMES)
def test_our_bits_when_installed_and_stock_s_when_not(run, name):
    ours = CASE.run(alignloss)[1]
    for _ in range(2):
        alignloss.mxnet.uninstall()
        alignloss.mxnet.uninstall()
        stock = run(CASE, name)[1]
        assert not np.array_equal(stock, ours)
        np.testing.assert_allclose(stock, ours, atol=1e-4)
        alignloss.mxnet.install()
        alignloss.mxnet.install()
        np.testing.assert_array_equal(run(CASE, name)[1], ours)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("start_installed", [False, True])
def test_a_hybridized_block_survives_switching_and_new_shapes(static, start_installed):
    block = mx.gluon.loss.CTCLoss("TNC")
    block.hybridize(static_alloc=static, static_shape=static)
    for turn in range(3):
        (alignloss.mxnet.uninstall, alignloss.mxnet.install)[(turn + start_installed) % 2]()
        case = random_case("ctc", 2 + turn, 12 + turn, 5, 3, blank=4)
        data, label = arguments(case, False, False)[0].values()
        data.attach_grad()
        with mx.autograd.record():
            loss = block(data, label)
        loss.backward()
        np.testing.assert_allclose(data.grad.asnumpy().swapaxes(0, 1), case.expected[1], atol=1e-4)


def test_two_contexts_give_the_gradients_of_one():
    features = np.random.default_rng(0).standard_normal((4, 25, 5), np.float32)
    labels = arguments(LAST, label_lengths=False)[0]["label"]

    def weight_gradient(contexts):
        layer = mx.gluon.nn.Dense(9, flatten=False, in_units=5)
        layer.initialize(mx.init.Constant(array(features[0, :9])), ctx=contexts)
        trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", update_on_kvstore=False)
        shards = [mx.gluon.utils.split_and_load(x, contexts) for x in (array(features), labels)]
        with mx.autograd.record():
            losses = [mx.gluon.loss.CTCLoss()(layer(x), y) for x, y in zip(*shards)]
        mx.autograd.backward(losses)
        trainer.allreduce_grads()
        return layer.weight.grad(contexts[0]).asnumpy()

    whole = weight_gradient([mx.cpu(0)])
    np.testing.assert_allclose(weight_gradient([mx.cpu(0), mx.cpu(1)]), whole, atol=1e-4)
    assert np.abs(whole).max() > 1


STOCK_PROGRAM = """
import sys, mxnet as mx
folder = sys.argv[1]
inputs = mx.nd.load(f"{folder}/inputs")
theirs = mx.gluon.SymbolBlock.imports(f"{folder}/ours-symbol.json", ["data0", "data1"])
mx.nd.save(f"{folder}/loss", theirs(*inputs))
block = mx.gluon.loss.CTCLoss("TNC", prefix="loss_")
block.hybridize()
block(*inputs)
block.export(f"{folder}/stock")
assert "alignloss" not in sys.modules
"""


def test_exported_graphs_load_with_and_without_us(tmp_path):
    case = LAST.replace(input_lengths=np.full(4, 25))
    inputs = list(arguments(case, False, False)[0].values())
    block = mx.gluon.loss.CTCLoss("TNC", prefix="loss_")
    block.hybridize()
    block(*inputs)
    block.export(str(tmp_path / "ours"))
    mx.nd.save(str(tmp_path / "inputs"), inputs)
    subprocess.run([sys.executable, "-c", STOCK_PROGRAM, tmp_path], check=True)

    stock_graph = tmp_path / "stock-symbol.json"
    assert stock_graph.read_bytes() == (tmp_path / "ours-symbol.json").read_bytes()
    np.testing.assert_allclose(
        mx.nd.load(str(tmp_path / "loss"))[0].asnumpy(), case.expected[0], 1e-5
    )
    loaded = mx.gluon.SymbolBlock.imports(str(stock_graph), ["data0", "data1"])
    np.testing.assert_array_equal(loaded(*inputs).asnumpy(), case.run(alignloss)[0])


def run_as_version_1_8(program):
    start = "import mxnet as mx, alignloss.mxnet as ours; mx.__version__ = '1.8.0'\n"
    command = [sys.executable, "-c", start + program]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_another_version_keeps_its_own_loss_with_one_warning():
    result = run_as_version_1_8(
        "ours.uninstall(); ours.install(); ours.install()\n"
        "print(mx.nd.ctc_loss(mx.nd.zeros((2, 1, 2)), mx.nd.array([[1, 1]])).asscalar())"
    )
    assert float(result.stdout) == 0  # Ours is inf.
    assert result.stderr.count("MXNet 1.8.0 is left as it is") == 1


def test_the_check_does_not_judge_another_versions_own_loss():
    result = run_as_version_1_8(
        "from alignloss._check.judge import judge_module; print(*judge_module('mxnet', []))"
    )
    assert "not run: our operator needs MXNet 1.9.1" in result.stdout
