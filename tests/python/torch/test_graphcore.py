"""The test grid of Graphcore's CTC and RNN-T losses, held to its limits and to our promise."""

import numpy as np
import pytest
import torch

from alignloss.torch import ctc_loss, joint_rnnt_loss, rnnt_loss
from conformance import random_case

REDUCTIONS = ("none", "mean", "sum")
# Loss, (T, U, C, N), options, and the limit of the gradient's error. The loss's is always 1e-5.
GRID = [
    *(("ctc", (6, 3, 5, 3), {"reduction": r}, 1e-4) for r in REDUCTIONS),
    *(("ctc", (20, 10, 5, n), {"reduction": r}, 1e-4) for r in REDUCTIONS for n in (1, 2, 3, 4)),
    *(("ctc", (375, 200, 36, n), {"reduction": "mean"}, 1e-4) for n in (1, 2, 4)),
    ("rnnt", (6, 3, 5, 3), {}, 1e-5),
    *(("rnnt", (20, 10, 5, n), {}, 1e-5) for n in (1, 2, 3, 4)),
    *(("rnnt", (197, 116, 64, 2), {"scale": s}, 1e-4) for s in (1, 2, 4, 16, 32, 64, 128)),
    *(("rnnt", (30, 15, 20, 4), {"splits": s}, 1e-5) for s in (None, [15, 15], [10, 10, 10])),
]


def squared_error(a, b):
    return np.sum((a - b) ** 2) / (np.sqrt(np.sum(a**2) * np.sum(b**2)) + 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize(("kind", "shape", "options", "limit"), GRID, ids=str)
def test_grid(kind, shape, options, limit, variable, dtype):
    frames, labels, classes, samples = shape
    rng = np.random.default_rng(0)
    case = random_case(kind, samples, frames, classes, labels)
    case = case.replace(
        scores=(rng.uniform(-1, 1, case.scores.shape) * options.get("scale", 1)).astype(dtype),
        input_lengths=frames - variable * rng.integers(0, frames // 4 + 1, samples),
        target_lengths=labels - variable * rng.integers(0, labels // 4 + 1, samples),
    )
    scores = torch.tensor(case.scores, requires_grad=True)
    rest = [torch.tensor(x) for x in (case.targets, case.input_lengths, case.target_lengths)]
    reduction = options.get("reduction", "none")
    if kind == "ctc":
        loss = ctc_loss(scores.transpose(0, 1), *rest, reduction=reduction, from_logits=True)
    elif "splits" in options:
        loss = joint_rnnt_loss(
            lambda rows, _: rows.reshape(samples, -1, labels + 1, classes),
            scores.flatten(2),
            torch.zeros(samples, labels + 1, 1),
            *rest,
            blank=0,
            reduction="none",
            splits=options["splits"],
        )
    else:
        loss = rnnt_loss(scores, *rest, blank=0, reduction="none")
    loss.sum().backward()

    weights = 1 / (samples * case.target_lengths) if reduction == "mean" else np.ones(samples)
    want_loss = case.expected[0] if reduction == "none" else case.expected[0] @ weights
    loss, gradient = loss.detach().double().numpy(), scores.grad.double().numpy()
    assert squared_error(loss, want_loss) < 1e-5
    assert squared_error(gradient, (case.expected[1].T * weights).T) < limit
    case.check(loss, gradient, weights=weights, expected=(want_loss, case.expected[1]))
