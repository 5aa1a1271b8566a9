"""Our modules that a toolkit's pickled model holds, as an earlier release wrote them."""

import pickle

import numpy as np
import pytest
import torch

from alignloss import reference
from conformance import STORED


# NeMo reports the loss times 1 + fastemit_lambda.
@pytest.mark.parametrize(("toolkit", "factor"), [("espnet", 1), ("nemo", 1.125)])
def test_a_pickled_transducer_loss_trains(toolkit, factor):
    scores = np.random.default_rng(0).standard_normal((2, 6, 4, 5), np.float32)
    labels = ([[1, 2, 2], [3, 1, 0]], [6, 4], [3, 2])
    loss, gradient = reference.rnnt_loss_and_grad(scores, *labels, blank=4, fastemit_lambda=0.125)
    module = pickle.loads((STORED / f"v3/toolkits/{toolkit}.pickle").read_bytes())
    logits = torch.tensor(scores, requires_grad=True)
    result = module(logits, *map(torch.tensor, labels))
    result.sum().backward()
    np.testing.assert_allclose(result.detach(), factor * loss, 1e-6)
    np.testing.assert_allclose(logits.grad, gradient, atol=1e-6)
