"""What autograd can ask of a loss, beyond one backward pass."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from alignloss.torch import ctc_loss
from torch_cases import KINDS, counted_calls, inputs, loss_and_gradient, module

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
every_loss = pytest.mark.parametrize("kind", KINDS)
every_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


def of_scores(kind, **options):
    scores, *labels = inputs(kind, 2, 5, torch.float64)
    loss = module(kind, **options)
    return lambda x: loss(x, *labels), scores


@every_loss
@pytest.mark.parametrize("offset", [1, 16])
@pytest.mark.parametrize("by_operators", [False, True])
def test_saved_tensors_may_be_copied_to_any_address(kind, offset, by_operators):
    def move(tensor):
        shift = max(offset // tensor.element_size(), 1)
        memory = tensor.new_empty(tensor.numel() + shift)
        moved.append(tensor.dtype)
        return memory[shift:].view(tensor.shape).copy_(tensor)

    moved, arguments = [], inputs(kind, 3, 400)
    expected = loss_and_gradient(module(kind, reduction="none"), *arguments)
    mode = forward_ad.dual_level() if by_operators else torch.enable_grad()
    with torch.autograd.graph.saved_tensors_hooks(move, move), mode:
        result = loss_and_gradient(module(kind, reduction="none"), *arguments)
    assert torch.uint8 in moved
    assert_close(result, expected, rtol=0, atol=0)


@every_loss
def test_a_step_describes_its_problem_once(kind):
    with counted_calls() as calls:
        loss_and_gradient(module(kind), *inputs(kind))
    assert len(calls) == 1


@every_loss
def test_offloaded_scores_are_freed(kind):
    leaf, *labels = inputs(kind)
    scores = leaf + 0
    alive = weakref.ref(scores)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        loss = module(kind)(scores, *labels)
    scores.detach().fill_(torch.nan)
    del scores
    gc.collect(0)
    assert alive() is None
    expected = loss_and_gradient(module(kind), leaf, *labels)[1]
    assert_close(torch.autograd.grad(loss, leaf)[0], expected)


@every_loss
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(kind, use_reentrant):
    scores, *labels = inputs(kind)
    checkpoint(module(kind), scores, *labels, use_reentrant=use_reentrant).backward()
    assert_close(scores.grad, loss_and_gradient(module(kind), scores, *labels)[1])


@every_loss
@every_reduction
def test_forward_mode_and_batched_gradients(kind, reduction):
    assert torch.autograd.gradcheck(
        *of_scores(kind, reduction=reduction),
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
        fast_mode=True,
    )


@every_loss
def test_each_way_to_a_directional_derivative(kind):
    loss, scores = of_scores(kind)
    direction = scores.detach().cos()
    expected = (loss_and_gradient(loss, scores)[1] * direction).sum()
    assert_close(torch.func.jvp(loss, (scores.detach(),), (direction,))[1], expected)
    assert_close(functional.jvp(loss, scores, direction)[1], expected)
    assert_close((torch.func.jacfwd(loss)(scores) * direction).sum(), expected)


@every_loss
def test_a_tangent_may_be_nan_in_the_padding(kind):
    loss, scores = of_scores(kind)
    gradient = loss_and_gradient(loss, scores)[1]
    direction = torch.where(gradient == 0, torch.nan, gradient)
    assert direction.isnan().any()
    assert_close(torch.func.jvp(loss, (scores,), (direction,))[1], gradient.square().sum())


def test_a_gradient_that_autograd_knows_to_be_zero():
    loss, scores = of_scores("ctc", reduction="none")
    assert not torch.autograd.grad(loss(scores).sgn().sum(), scores)[0].any()


@every_reduction
@pytest.mark.parametrize("from_logits", [False, True])
def test_the_second_derivative_of_ctc(from_logits, reduction):
    assert torch.autograd.gradgradcheck(
        *of_scores("ctc", from_logits=from_logits, reduction=reduction),
        check_fwd_over_rev=True,
        fast_mode=reduction != "none",
    )


def test_each_way_to_a_hessian_product():
    loss, scores = of_scores("ctc")
    x, v = scores.detach(), scores.detach().cos()
    ahead, behind = (loss_and_gradient(loss, scores + step * v)[1] for step in (1e-5, -1e-5))
    expected = (ahead - behind) / 2e-5
    grad, jvp = torch.func.grad, torch.func.jvp

    def slope(x):
        return jvp(loss, (x,), (v,))[1]

    assert_close(functional.vhp(loss, x, v)[1], expected)
    assert_close(functional.hvp(loss, x, v)[1], expected)
    assert_close(jvp(grad(loss), (x,), (v,))[1], expected)
    assert_close(grad(slope)(x), expected)
    assert_close(jvp(slope, (x,), (v,))[1], (expected * v).sum())
    for hessian in (torch.func.hessian(loss), torch.func.jacfwd(torch.func.jacfwd(loss))):
        assert_close(torch.tensordot(hessian(x), v, 3), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_penalty_after_log_softmax(dtype):
    def penalty_gradient(scores, from_logits):
        given = scores if from_logits else scores.log_softmax(-1)
        loss = ctc_loss(given, *labels, from_logits=from_logits)
        (gradient,) = torch.autograd.grad(loss, scores, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), scores)[0]

    scores, *labels = inputs("ctc", dtype=dtype)
    expected = penalty_gradient(scores.double(), from_logits=True)
    for from_logits in (False, True):
        result = penalty_gradient(scores, from_logits)
        assert result.dtype == dtype
        assert (result - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


@every_loss
def test_a_derivative_that_we_lack_is_an_error_and_not_zero(kind):
    loss, scores = of_scores(kind)
    order, name = (3, "third") if kind == "ctc" else (2, "second")

    def by_backward(function):
        return lambda x: torch.autograd.grad(function(x), x, create_graph=True)[0].square().sum()

    def by_jvp(function):
        return lambda x: torch.func.jvp(function, (x,), (scores.detach(),))[1]

    def by_grad(function):
        return lambda x: torch.func.grad(function)(x).square().sum()

    for inner, outer in ((by_backward,) * 2, (by_jvp,) * 2, (by_grad, by_jvp), (by_jvp, by_grad)):
        function = loss
        for _ in range(order - 1):
            function = inner(function)
        with pytest.raises(RuntimeError, match=f"no {name} derivative"):
            outer(function)(scores)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("route", ["compiled", "direct", "operators"])
def test_a_node_that_is_called_by_hand_shows_the_impossible_samples(route, zero_infinity):
    """FunASR and ESPnet find the samples to drop in this way."""
    scores, targets, frames, counts = inputs("ctc")
    frames[1], counts[1] = 1, 2
    targets = targets.short() if route == "direct" else targets
    options = {"reduction": "none", "zero_infinity": zero_infinity}
    with torch.overrides.BaseTorchFunctionMode() if route == "operators" else nullcontext():
        losses = ctc_loss(scores.log_softmax(2), targets, frames, counts, **options)
    by_hand = losses.grad_fn(torch.ones_like(losses))
    assert by_hand.sum((0, 2)).isfinite().tolist() == [True, zero_infinity, True]
    gradient = torch.autograd.grad(losses.sum(), scores)[0]
    assert gradient[:, 0].any() and not gradient[:, 1].any()
