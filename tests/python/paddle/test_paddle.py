import inspect

import numpy as np
import paddle
import pytest

import alignloss.paddle
import blank_labels
import conformance
from conformance import random_case

CASE = random_case("ctc", 4, 25, 9, 6, ragged=True)


@pytest.fixture(autouse=True)
def installed():
    alignloss.paddle.install()
    yield
    alignloss.paddle.uninstall()


def arguments(case):
    """Batch-major logits, which PaddleOCR transposes, and then the labels."""
    lengths = map(paddle.to_tensor, (case.input_lengths, case.target_lengths))
    logits = paddle.to_tensor(case.scores, stop_gradient=False)
    return logits, paddle.to_tensor(case.targets.astype(np.int32)), *lengths


def run(case, reduction="none", weights=1.0, norm_by_times=False, **options):
    logits, *labels = arguments(case)
    loss_of = paddle.nn.CTCLoss(case.blank, reduction, **options)
    loss = loss_of(logits.transpose((1, 0, 2)), *labels, norm_by_times)
    (loss * paddle.to_tensor(weights, loss.dtype)).sum().backward()
    return loss.numpy(), logits.grad.numpy()


@pytest.mark.parametrize(
    "case", [x for x in conformance.cases("ctc", from_logits=True) if x.scores.size], ids=str
)
def test_conformance(case):
    weights = np.linspace(-1, 2, len(case.scores))
    case.check(*run(case, weights=weights), weights=weights)


@pytest.mark.parametrize("case", blank_labels.BAD_CASES, ids=str)
def test_bad_input_is_named(case):
    with pytest.raises(ValueError, match=case.error):
        run(case)


@pytest.mark.filterwarnings("ignore:alignloss")
@pytest.mark.parametrize("norm_by_times", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("case", [CASE, CASE.astype(np.float64)], ids=["float32", "float64"])
def test_it_agrees_with_stock(case, reduction, norm_by_times):
    ours = run(case, reduction, norm_by_times=norm_by_times)
    alignloss.paddle.uninstall()
    for result, stock in zip(ours, run(case, reduction, norm_by_times=norm_by_times)):
        assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
        np.testing.assert_allclose(result, stock, 1e-5, 3e-5)


def test_a_label_may_be_the_blank_as_in_stock():
    case = blank_labels.case(0)
    with pytest.warns(UserWarning, match="which is the blank"):
        case.check(*run(case))
    alignloss.paddle.uninstall()
    case.check(run(case)[0])


def test_no_alignment_costs_inf_unless_either_option_says_0():
    case = CASE.replace(input_lengths=np.array([25, 2, 25, 25]))
    case.check(*run(case))
    case.check(*run(case, zero_infinity=True), no_alignment=0)
    alignloss.paddle.install(zero_infinity=True)
    case.check(*run(case), no_alignment=0)


def test_changes_between_the_passes():
    logits, *labels = arguments(CASE)
    scores = logits.transpose((1, 0, 2)) * 1
    first, second = (paddle.nn.functional.ctc_loss(scores, *labels, reduction="sum") for _ in "12")
    for tensor in labels:
        tensor.zero_()
    first.backward(retain_graph=True)
    CASE.check(CASE.expected[0], logits.grad.numpy())
    scores.scale_(2)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        second.backward()


def test_the_signature_is_stock_and_uninstall_restores_it():
    ours = paddle.nn.functional.ctc_loss
    alignloss.paddle.uninstall()
    stock = paddle.nn.functional.ctc_loss
    assert stock is not ours
    described = (inspect.signature(f, follow_wrapped=False).parameters for f in (ours, stock))
    first, second = ([(x.name, x.default) for x in found.values()] for found in described)
    assert first == second


def test_a_static_graph_keeps_stock():
    logits, *labels = arguments(CASE)
    static = paddle.jit.to_static(paddle.nn.CTCLoss(reduction="none"), full_graph=True)
    with pytest.warns(UserWarning, match="static graphs"):
        CASE.check(static(logits.transpose((1, 0, 2)), *labels).numpy())
