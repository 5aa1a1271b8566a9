import inspect

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import conformance
from alignloss import _libraries
from alignloss.mindspore import CTCLoss, CTCLossV2, ctc_loss, relocate

CASE = conformance.random_case("ctc", 3, 21, 7, 6, ragged=True, blank=2)
both_forms = pytest.mark.parametrize("flat", [False, True], ids=["padded", "flat"])
# MindSpore takes seconds to shut down a graph that failed, so one test covers errors in that mode.
pynative_only = pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE], ids=["pynative"], indirect=True)


@pytest.fixture(autouse=True, params=[ms.PYNATIVE_MODE, ms.GRAPH_MODE], ids=["pynative", "graph"])
def mode(request, monkeypatch, tmp_path):
    ms.set_context(mode=request.param)
    monkeypatch.chdir(tmp_path)  # MindSpore leaves a report here when a graph fails to compile.


def tensors_of(case, flat=False):
    targets = np.concatenate(case.target_list) if flat else case.targets
    arrays = (case.scores.swapaxes(0, 1), targets, case.input_lengths, case.target_lengths)
    return [ms.Tensor(np.ascontiguousarray(array)) for array in arrays]


class WithGradient(nn.Cell):
    """The outputs of `network`, and the gradient of its loss, weighted."""

    def __init__(self, network, weights=1.0):
        super().__init__()
        self.network = network
        self.weights = ms.Tensor(np.asarray(weights, np.float32))

    def total(self, scores, labels):
        outputs = self.network(scores, *labels)
        loss = outputs[0] if isinstance(outputs, tuple) else outputs
        return (loss * self.weights).sum(), loss

    def construct(self, scores, targets, input_lengths, target_lengths):
        labels = (targets, input_lengths, target_lengths)
        (_, loss), gradient = ms.value_and_grad(self.total, has_aux=True)(scores, labels)
        return loss, gradient


def differentiate(network, tensors, weights=1.0):
    loss, gradient = WithGradient(network, weights)(*tensors)
    return loss.asnumpy(), gradient.asnumpy().swapaxes(0, 1)


def network_for(case, kind=CTCLossV2, reduction="none", **options):
    return kind(case.blank, reduction, from_logits=case.from_logits, **options)


@both_forms
@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_conformance(case, flat):
    weights = np.linspace(-1, 2, len(case.scores))
    results = differentiate(network_for(case), tensors_of(case, flat), weights)
    case.check(*results, weights=weights)


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_log_alpha_ends_at_the_loss(case):
    log_alpha = network_for(case)(*tensors_of(case))[1].asnumpy()
    assert log_alpha.shape == (*case.scores.shape[:2], 2 * case.targets.shape[1] + 1)
    assert (log_alpha[~case.used] == -np.inf).all()
    for n in np.flatnonzero(case.input_lengths):
        states = log_alpha[n, case.input_lengths[n] - 1, : 2 * case.target_lengths[n] + 1]
        with np.errstate(invalid="ignore"):
            loss = -np.logaddexp.reduce(states[-2:].astype(float))
        np.testing.assert_allclose(loss, case.expected[0][n], 1e-6, 2e-5)


@pynative_only
@pytest.mark.parametrize("case", conformance.bad_cases("ctc"), ids=str)
def test_bad_input_is_refused_and_the_next_call_works(case):
    # Raised by the call itself, with no result read and nothing left in MindSpore's queue.
    with pytest.raises(RuntimeError, match=f"(targets|lengths): {case.error}") as raised:
        network_for(case, CTCLoss, "mean")(*tensors_of(case))
    assert isinstance(raised.value, ValueError)
    CASE.check(network_for(CASE)(*tensors_of(CASE))[0].asnumpy())


@pytest.mark.parametrize("kept", ["loss", "log_alpha", "gradient"])
def test_bad_input_is_refused_whichever_result_is_kept(kept):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.loss = network_for(CASE)

        def construct(self, scores, targets, input_lengths, target_lengths):
            loss, log_alpha = self.loss(scores, targets, input_lengths, target_lengths)
            return log_alpha if kept == "log_alpha" else loss

    # MindSpore never runs a compiled graph again once it has failed, so each call gets its own.
    def run(case):
        return (ms.grad(Net()) if kept == "gradient" else Net())(*tensors_of(case)).asnumpy()

    before = run(CASE)
    with pytest.raises(RuntimeError, match="input_lengths: sample 1 has length 22"):
        run(CASE.replace(input_lengths=np.array([21, 22, 21])))
    np.testing.assert_array_equal(run(CASE), before)


def test_published_fixture_as_a_cell():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.loss = CTCLossV2(blank=table["blank"], from_logits=True)

        def construct(self, logits, targets, input_lengths, target_lengths):
            loss, _ = self.loss(logits, targets, input_lengths, target_lengths)
            return (loss / target_lengths).mean()

    table = conformance.PUBLISHED["mindspore"]
    labels = [
        ms.Tensor(table[key], ms.int32) for key in ("targets", "input_lengths", "target_lengths")
    ]
    inputs = (ms.Tensor(table["logits"], ms.float32), *labels)
    np.testing.assert_allclose(Net()(*inputs).asnumpy(), table["loss"], 0, 1e-4)
    np.testing.assert_allclose(ms.grad(Net())(*inputs).asnumpy(), table["gradient"], 0, 1e-5)


@both_forms
def test_log_alpha_is_stock(flat):
    stock = ops.CTCLossV2(CASE.blank)(*tensors_of(CASE))
    for ours, wanted in zip(CTCLossV2(CASE.blank)(*tensors_of(CASE, flat)), stock):
        np.testing.assert_allclose(ours.asnumpy(), wanted.asnumpy(), 1e-5, 1e-5)


@pynative_only
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-7), (np.float64, 1e-13)])
@pytest.mark.parametrize("labels", [15, 16, 33])
def test_every_cell_of_log_alpha_across_vectors(labels, dtype, tolerance):
    case = conformance.random_case("ctc", 3, 80, 19, labels, ragged=True).astype(dtype)
    logits, *others = tensors_of(case)
    wide = logits.asnumpy().astype(float)
    log_probs = ms.Tensor(wide - np.logaddexp.reduce(wide, axis=2, keepdims=True))
    wanted = ops.CTCLossV2()(log_probs, *others)[1].asnumpy()
    np.testing.assert_allclose(network_for(case)(logits, *others)[1].asnumpy(), wanted, tolerance)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("form", ["function", "cell"])
def test_agrees_with_stock_after_log_softmax(form, reduction):
    class Net(nn.Cell):
        def __init__(self, function, cell):
            super().__init__()
            self.function, self.cell = function, cell(CASE.blank, reduction)

        def construct(self, logits, targets, input_lengths, target_lengths):
            inputs = (ops.log_softmax(logits), targets, input_lengths, target_lengths)
            return self.cell(*inputs) if form == "cell" else self.function(*inputs, 2, reduction)[0]

    tensors = tensors_of(CASE.replace(target_lengths=np.array([6, 0, 3])))
    ours = differentiate(Net(ctc_loss, CTCLoss), tensors)
    for got, wanted in zip(ours, differentiate(Net(ops.ctc_loss, nn.CTCLoss), tensors)):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 1e-5, 5e-5)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (ctc_loss, ops.ctc_loss),
        (CTCLoss.__init__, nn.CTCLoss.__init__),
        (CTCLoss.construct, nn.CTCLoss.construct),
    ],
)
def test_signatures_are_stock(ours, stock):
    def describe(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert describe(ours) == describe(stock)


def test_unbatched_input():
    scores, targets, *lengths = tensors_of(CASE)
    loss = network_for(CASE, CTCLoss)(scores[:, 0], targets[0], *(each[:1] for each in lengths))
    assert loss.shape == ()
    np.testing.assert_allclose(loss.asnumpy(), CASE.expected[0][0], 1e-6)


@both_forms
def test_lengths_as_tuples(flat):
    lengths = (tuple(CASE.input_lengths.tolist()), tuple(CASE.target_lengths.tolist()))
    CASE.check(network_for(CASE)(*tensors_of(CASE, flat)[:2], *lengths)[0].asnumpy())


def test_zero_infinity():
    case = CASE.replace(input_lengths=np.array([3, 21, 21]))
    results = differentiate(network_for(case, zero_infinity=True), tensors_of(case))
    case.check(*results, no_alignment=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_score_types(dtype):
    case = CASE.astype(dtype)
    loss, gradient = differentiate(network_for(case), tensors_of(case))
    assert (loss.dtype, gradient.dtype) == (np.promote_types(dtype, np.float32), dtype)
    case.check(loss, gradient)


def test_bfloat16():
    scores, *labels = tensors_of(CASE)
    scores = scores.astype(ms.bfloat16)
    case = CASE.replace(scores=scores.float().asnumpy().swapaxes(0, 1))
    loss, gradient = WithGradient(network_for(case))(scores, *labels)
    assert gradient.dtype == ms.bfloat16
    case.check(loss.asnumpy())
    gradient = gradient.float().asnumpy().swapaxes(0, 1)
    np.testing.assert_allclose(gradient, case.expected[1], 2.0**-8, 2e-5)


@both_forms
def test_empty_batch(flat):
    shapes = [(5, 0, 3), (0,) if flat else (0, 2), (0,), (0,)]
    tensors = [ms.Tensor(np.zeros(shape, np.float32)) for shape in shapes]
    loss, log_alpha = CTCLossV2()(*tensors)
    assert (loss.asnumpy().shape, log_alpha.asnumpy().shape[:2]) == ((0,), (0, 5))


def test_function_under_jit():
    @ms.jit
    def compiled(scores, targets):
        return ctc_loss(scores, targets, *lengths, CASE.blank, "none", from_logits=True)[0]

    lengths = (tuple(CASE.input_lengths.tolist()), tuple(CASE.target_lengths.tolist()))
    CASE.check(compiled(*tensors_of(CASE)[:2]).asnumpy())


@both_forms
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_label_types(dtype, flat):
    scores, *labels = tensors_of(CASE, flat)
    tensors = [scores, *(ms.Tensor(each.asnumpy().astype(dtype)) for each in labels)]
    CASE.check(*differentiate(network_for(CASE), tensors))


def test_strided_scores():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.loss = network_for(CASE)

        def construct(self, scores, *labels):
            return self.loss(scores.swapaxes(0, 1), *labels)

    loss, gradient = differentiate(Net(), [ms.Tensor(CASE.scores), *tensors_of(CASE)[1:]])
    CASE.check(loss, gradient.swapaxes(0, 1))


@both_forms
def test_dynamic_shapes(flat):
    network = WithGradient(network_for(CASE))
    tensors = tensors_of(CASE, flat)
    network.set_inputs(*(ms.Tensor(shape=[None] * x.ndim, dtype=x.dtype) for x in tensors))
    for case in (CASE, conformance.random_case("ctc", 5, 30, 11, 9, blank=2)):
        loss, gradient = network(*tensors_of(case, flat))
        case.check(loss.asnumpy(), gradient.asnumpy().swapaxes(0, 1))


@pynative_only
@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, CASE.scores[0], ValueError, "log_probs has 2 dimensions"),
        (0, CASE.scores.astype(int), TypeError, "log_probs has type"),
        (1, CASE.targets[:2], RuntimeError, r"targets has shape \(2, 6\)"),
        (1, CASE.targets[0], RuntimeError, "target_lengths sum to"),
        (1, CASE.targets + 0.5, RuntimeError, "targets: sample 0 .* not a whole number"),
        (2, np.array([21, 21]), RuntimeError, r"input_lengths has shape \(2,\)"),
    ],
)
def test_bad_arguments(position, value, error, message):
    tensors = tensors_of(CASE)
    tensors[position] = ms.Tensor(value)
    with pytest.raises(error, match=message):
        network_for(CASE)(*tensors)[0].asnumpy()


@pynative_only
@pytest.mark.parametrize("position", [0, 2])
def test_masked_arrays_are_refused(position):
    tensors = tensors_of(CASE)
    tensors[position] = np.ma.masked_equal(tensors[position].asnumpy(), 21)
    with pytest.raises(ValueError, match="s is a masked array"):
        network_for(CASE)(*tensors)


def test_second_derivative_is_refused():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first = WithGradient(network_for(CASE))

        def construct(self, scores, targets, input_lengths, target_lengths):
            return (self.first(scores, targets, input_lengths, target_lengths)[1] ** 2).sum()

    with pytest.raises(RuntimeError, match="bprop not defined"):
        ms.grad(Net())(*tensors_of(CASE)).asnumpy()


def test_bad_options():
    with pytest.raises(ValueError, match="reduction is max"):
        CTCLoss(reduction="max")
    with pytest.raises(ValueError, match="takes only 'none'"):
        CTCLossV2(reduction="mean")
    with pytest.raises(TypeError, match="must be an int"):
        ctc_loss(*tensors_of(CASE), blank=0.5)


def test_exported_graph_runs(tmp_path):
    ms.export(
        network_for(CASE), *tensors_of(CASE), file_name=str(tmp_path / "net"), file_format="MINDIR"
    )
    loss, _ = nn.GraphCell(ms.load(str(tmp_path / "net.mindir")))(*tensors_of(CASE))
    CASE.check(loss.asnumpy())


@pynative_only
@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_relocate_refuses_other_files_and_writes_nothing(tmp_path, content):
    (tmp_path / "net.mindir").write_bytes(content)
    with pytest.raises(ValueError, match=r"net\.mindir is not an unencrypted MindIR file"):
        relocate("net.mindir", "moved.mindir")
    assert [path.name for path in tmp_path.iterdir()] == ["net.mindir"]


@pytest.mark.parametrize("relocated", [False, True], ids=["in place", "relocated"])
def test_exported_graph_of_the_first_release_runs(monkeypatch, tmp_path, relocated):
    """It holds all three kernels, and stores their library's path, here a relative one."""
    path = conformance.STORED / "v1/mindspore.mindir"
    if relocated:
        relocate(path, path := tmp_path / "moved.mindir")
    else:
        monkeypatch.chdir(_libraries.DIRECTORY)
    graph = ms.load(str(path))
    loss, log_alpha, gradient = nn.GraphCell(graph)(*tensors_of(CASE))
    CASE.check(loss.asnumpy(), gradient.asnumpy().swapaxes(0, 1))
    wanted = network_for(CASE)(*tensors_of(CASE))[1]
    np.testing.assert_array_equal(log_alpha.asnumpy(), wanted.asnumpy())


@pynative_only
def test_lengths_that_are_shares_are_refused_but_small_integers_are_not():
    scores, targets = ms.ops.zeros((5, 1, 3)), ms.Tensor([[1]])
    assert CTCLoss()(scores, targets, ms.Tensor([1], ms.uint8), (1,)) == 0
    with pytest.raises(ValueError, match=r"input_lengths is floating point .* relative lengths"):
        CTCLoss()(scores, targets, ms.Tensor([1.0]), (1,))
