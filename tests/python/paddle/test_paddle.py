import gc
import inspect
import warnings
import weakref

import numpy as np
import paddle
import pytest

import alignloss.paddle
import blank_labels
import conformance
from conformance import random_case

CASE = random_case("ctc", 4, 25, 9, 6, ragged=True)
HAS_ZERO_INFINITY = "zero_infinity" in inspect.signature(paddle.nn.functional.ctc_loss).parameters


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
    if HAS_ZERO_INFINITY:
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
    with pytest.raises((RuntimeError, OSError), match=r"changed in place|by an inplace op"):
        second.backward()


def losses_and_logits():
    logits, *labels = arguments(CASE)
    return paddle.nn.CTCLoss(reduction="none")(logits.transpose((1, 0, 2)), *labels), logits


def test_a_retained_graph_runs_again_with_other_weights():
    losses, logits = losses_and_logits()
    for n, is_retained in enumerate([True, True, False]):
        logits.clear_gradient(False)
        losses[n].backward(retain_graph=is_retained)
        CASE.check(losses.numpy(), logits.grad.numpy(), weights=np.eye(4)[n])
    with pytest.raises(SystemError, match="retain_graph=True"):
        losses.sum().backward()


def test_grad_with_a_hook_on_the_loss_and_another_use_of_the_logits():
    losses, logits = losses_and_logits()
    losses.register_hook(lambda gradient: 3 * gradient)
    for _ in range(2):
        (gradient,) = paddle.grad(losses.sum() + logits.sum(), logits, retain_graph=True)
        np.testing.assert_allclose(gradient.numpy(), 3 * CASE.expected[1] + 1, atol=2e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_loss_may_be_recomputed(use_reentrant):
    from paddle.distributed.fleet.utils import recompute

    logits, *labels = arguments(CASE)
    scores, loss_of = logits.transpose((1, 0, 2)), paddle.nn.CTCLoss(reduction="none")
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    losses = recompute(lambda x: loss_of(x, *labels), scores, **options)
    losses.sum().backward()
    CASE.check(losses.numpy(), logits.grad.numpy())


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="older sums of empty tensors fail")
def test_an_empty_batch():
    logits, *labels = (x[:0] for x in arguments(CASE))
    loss = paddle.nn.functional.ctc_loss(logits.transpose((1, 0, 2)), *labels, reduction="sum")
    assert loss.item() == 0 and tuple(paddle.grad(loss, logits)[0].shape) == (0, 25, 9)


def test_mixed_precision_rounds_nothing():
    logits, *labels = arguments(CASE)
    scores = logits.transpose((1, 0, 2))
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        losses = paddle.nn.CTCLoss(reduction="none")(scores, *labels)
    losses.sum().backward()
    CASE.check(losses.numpy(), logits.grad.numpy())


@pytest.mark.parametrize("is_retained", [False, True])
def test_a_kept_loss_keeps_the_logits_only_with_its_graph(is_retained):
    losses, _ = losses_and_logits()
    (call,) = (weakref.ref(x) for x in gc.get_objects() if type(x) is alignloss.paddle._Call)
    losses.sum().backward(retain_graph=is_retained)
    assert (call() is not None) == is_retained
    del losses
    assert call() is None


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_lengths_may_be_columns_as_in_stock(reduction):
    case = CASE.replace(
        input_lengths=CASE.input_lengths[:, None], target_lengths=CASE.target_lengths[:, None]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = run(case, reduction)
    assert any("shape (N, 1)" in str(x.message) for x in caught) == (reduction == "mean")
    alignloss.paddle.uninstall()
    case = case.replace(input_lengths=CASE.input_lengths)  # Stock's backward pass needs that.
    for result, stock in zip(ours, run(case, reduction)):
        np.testing.assert_allclose(result, stock, 1e-5, 3e-5)


def test_a_loss_whose_code_we_do_not_know_is_left_alone(tmp_path, monkeypatch):
    alignloss.paddle.uninstall()
    stock = paddle.nn.functional.ctc_loss
    changed = inspect.getsource(stock).replace("paddle.mean(", "2 * paddle.mean(")
    (tmp_path / "loss.py").write_text(changed)
    monkeypatch.setattr(paddle.nn.functional.loss, "__file__", str(tmp_path / "loss.py"))
    with pytest.warns(UserWarning, match="Paddle .* is left as it is") as caught:
        alignloss.paddle.install()
    assert len(caught) == 1 and paddle.nn.functional.ctc_loss is stock


def test_the_signature_is_stock_and_uninstall_restores_it():
    ours = paddle.nn.functional.ctc_loss
    alignloss.paddle.uninstall()
    stock = paddle.nn.functional.ctc_loss
    assert stock is not ours
    described = (inspect.signature(f, follow_wrapped=False).parameters for f in (ours, stock))
    first, second = ([(x.name, x.default) for x in found.values()] for found in described)
    assert first == second + [("zero_infinity", False)] * (not HAS_ZERO_INFINITY)


def test_a_static_graph_keeps_stock():
    logits, *labels = arguments(CASE)
    static = paddle.jit.to_static(paddle.nn.CTCLoss(reduction="none"), full_graph=True)
    with pytest.warns(UserWarning, match="static graphs"):
        CASE.check(static(logits.transpose((1, 0, 2)), *labels).numpy())
