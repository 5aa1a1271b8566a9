import numpy as np
import pytest
import torch

import conformance
from alignloss import reference
from alignloss.torch import RNNTLoss, rnnt_loss
from conformance import random_case
from torch_cases import deterministic

CASE = random_case("rnnt", 3, 12, 6, 4, ragged=True, blank=5)


def tensors(case, dtype=None):
    scores = torch.tensor(case.scores, dtype=dtype, requires_grad=True)
    return scores, *map(torch.tensor, (case.targets, case.input_lengths, case.target_lengths))


def loss_and_gradient(function, scores, *labels, **options):
    loss = function(scores, *labels, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), scores)[0]


@pytest.mark.parametrize("case", conformance.cases("rnnt"), ids=str)
def test_conformance(case):
    scores, *labels = tensors(case)
    weights = np.linspace(-1, 2, len(case.scores))
    loss = rnnt_loss(scores, *labels, case.blank, -1, "none", case.from_logits)
    loss.backward(torch.tensor(weights))
    case.check(loss.detach(), scores.grad, weights=weights)


@pytest.mark.parametrize("case", conformance.bad_cases("rnnt"), ids=str)
def test_bad_labels_and_lengths(case):
    with pytest.raises(ValueError, match=f"(targets|logit_lengths|target_lengths): {case.error}"):
        rnnt_loss(*tensors(case), blank=0)


def test_the_defaults_are_the_last_class_and_the_mean_over_samples():
    loss, gradient = loss_and_gradient(RNNTLoss(), *tensors(CASE))
    np.testing.assert_allclose(loss, CASE.expected[0].mean(), 1e-6)
    np.testing.assert_allclose(gradient, CASE.expected[1] / 3, atol=1e-6)


@pytest.mark.parametrize("fused", [True, False])
def test_clamp_clips_before_the_upstream_factor(fused):
    case = CASE.replace(from_logits=fused)
    scores, *labels = tensors(case)
    (10 * RNNTLoss(-1, 0.05, "sum", fused)(scores, *labels)).backward()
    np.testing.assert_allclose(scores.grad, 10 * case.expected[1].clip(-0.05, 0.05), atol=1e-5)


def test_streaming_options():
    options = {"fastemit_lambda": 0.1, "delay_penalty": 0.05}
    result = loss_and_gradient(RNNTLoss(reduction="none", **options), *tensors(CASE))
    CASE.check(*result, expected=CASE.run(reference, **options))


def test_strided_input():
    scores, *labels = tensors(CASE)
    for order in ((1, 0, 2, 3), (0, 1, 3, 2)):
        strided = scores.permute(order).contiguous().permute(order)
        CASE.check(*loss_and_gradient(rnnt_loss, strided, *labels, reduction="none"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_add_only_rounding(dtype):
    scores, *labels = tensors(CASE, dtype)
    loss, gradient = loss_and_gradient(rnnt_loss, scores.float(), *labels)
    result = loss_and_gradient(rnnt_loss, scores, *labels)
    torch.testing.assert_close(result, (loss, gradient.to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"fused_log_softmax": False}, {"delay_penalty": 0.2}])
def test_gradcheck(options):
    arguments = tensors(random_case("rnnt", 2, 4, 4, 3, ragged=True, blank=3), torch.float64)
    assert torch.autograd.gradcheck(RNNTLoss(reduction="none", **options), arguments)


@deterministic()
def test_opcheck():
    arguments = (True, *tensors(CASE), -1, True, 0.0, 0.0, 0.0)
    assert set(torch.library.opcheck(torch.ops.alignloss.rnnt_loss, arguments).values()) == {
        "SUCCESS"
    }


def test_compiles_whole():
    compiled = torch.compile(RNNTLoss(reduction="none"), fullgraph=True, dynamic=True)
    for case in (CASE, random_case("rnnt", 2, 9, 8, 10, blank=7)):
        case.check(*loss_and_gradient(compiled, *tensors(case)))
