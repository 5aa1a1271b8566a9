import numpy as np
import pytest

import enumeration
from alignloss import reference
from alignloss._numpy import hessian
from alignloss._numpy.hessian import ctc_hessian_product

TARGETS = [[1, 2, 2], [3], [], [2, 1], [1, 1, 1], [], [2]]
FRAMES = [6, 4, 3, 2, 4, 0, 0]  # The fifth and the last have no alignment.


def batch():
    return np.random.default_rng(0).normal(size=(2, 6, len(TARGETS), 4))


def differences(gradient_of, scores, vector, step=1e-5):
    return (gradient_of(scores + step * vector) - gradient_of(scores - step * vector)) / (2 * step)


@pytest.mark.parametrize("target", [[], [1], [1, 1], [2, 1, 2]])
def test_it_is_minus_the_covariance_of_the_paths(target):
    scores, vector = np.random.default_rng(1).normal(size=(2, 5, 3))
    paths = list(enumeration.ctc_paths(scores, target, 0))
    weights = np.exp([log_prob for log_prob, _ in paths])
    taken = np.array([np.eye(3)[[label for _, label in arcs]].ravel() for _, arcs in paths])
    covariance = np.cov(taken.T, aweights=weights, ddof=0)
    product = ctc_hessian_product(scores[:, None], vector[:, None], [target], from_logits=False)
    np.testing.assert_allclose(product.ravel(), -covariance @ vector.ravel(), atol=1e-14)


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("mask", [0.0, -np.inf, -1e9, float(np.finfo(np.float32).min)])
def test_it_is_the_gradients_derivative(from_logits, mask):
    scores, vector = batch()
    scores[1, :, 2] += mask
    scores[0, :, 3] += mask
    expected = differences(
        lambda x: reference.ctc_loss_and_grad(x, TARGETS, FRAMES, from_logits=from_logits)[1],
        scores,
        vector,
    )
    product = ctc_hessian_product(scores, vector, TARGETS, FRAMES, from_logits=from_logits)
    np.testing.assert_allclose(product, expected, atol=1e-9)
    assert product[:, 0].any()
    assert not product[:, 4:].any()


@pytest.mark.parametrize("from_logits", [True, False])
def test_a_wildcard_is_an_appended_column(from_logits):
    scores, vector = batch()[:, :, :3]
    options = {"from_logits": from_logits, "wildcard": 9, "wildcard_log_prob": -1.1}

    def gradient_of(x):
        log_probs = x - from_logits * np.logaddexp.reduce(x, axis=2, keepdims=True)
        wider = np.pad(log_probs, ((0, 0), (0, 0), (0, 1)), constant_values=-1.1)
        _, gradient = reference.ctc_loss_and_grad(
            wider, [[4, 1, 4], [4, 4], [2]], from_logits=False
        )
        gradient = gradient[..., :4]
        return gradient - from_logits * np.exp(log_probs) * gradient.sum(axis=2, keepdims=True)

    product = ctc_hessian_product(scores, vector, [[9, 1, 9], [9, 9], [2]], **options)
    np.testing.assert_allclose(product, differences(gradient_of, scores, vector), atol=1e-9)


def test_stretches_and_groups_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    scores, vector = rng.standard_normal((2, 60, 5, 4))
    labels = [rng.integers(1, 4, size) for size in (9, 0, 20, 3, 5)], [60, 7, 59, 2, 31]
    expected = differences(lambda x: reference.ctc_loss_and_grad(x, *labels)[1], scores, vector)
    monkeypatch.setattr(hessian, "_NUMBERS_IN_A_STRETCH", 1)
    monkeypatch.setattr(hessian, "_STATES_IN_A_GROUP", 90)
    np.testing.assert_allclose(ctc_hessian_product(scores, vector, *labels), expected, atol=1e-8)


def test_the_blank_before_a_blank_label_may_be_skipped():
    scores, vector = batch()[:, :2, :1]
    # The one path is 1, blank, so the loss is a sum of two cross-entropies.
    probs = np.exp(scores - np.logaddexp.reduce(scores, axis=2, keepdims=True))
    expected = probs * (vector - (probs * vector).sum(axis=2, keepdims=True))
    product = ctc_hessian_product(scores, vector, [[1, 0]], allow_blank_labels=True)
    np.testing.assert_allclose(product, expected, atol=1e-14)


def test_forms_and_padding_change_nothing():
    scores, vector = batch()
    expected = ctc_hessian_product(scores, vector, TARGETS, FRAMES)
    lengths = [len(target) for target in TARGETS]
    padded = [target + [-7] * (4 - len(target)) for target in TARGETS]
    for n, frames in enumerate(FRAMES):
        scores[frames:, n] = vector[frames:, n] = np.nan
    for targets in (np.array(padded), np.concatenate(TARGETS)):
        product = ctc_hessian_product(scores, vector, targets, FRAMES, lengths)
        np.testing.assert_array_equal(product, expected)

    moved = [np.roll(x, -1, axis=2).swapaxes(0, 1) for x in (scores, vector)]
    lower = [[label - 1 for label in target] for target in TARGETS]
    product = ctc_hessian_product(*moved, lower, FRAMES, blank=-1, layout="NTC")
    np.testing.assert_allclose(np.roll(product, 1, axis=2).swapaxes(0, 1), expected, atol=1e-14)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize(("from_logits", "column"), [(True, 1), (False, 3), (False, 1)])
def test_nan_goes_where_the_gradients_does(fault, from_logits, column):
    scores, vector = batch()
    scores[2, 1, column] = fault
    _, gradient = reference.ctc_loss_and_grad(scores, TARGETS, FRAMES, from_logits=from_logits)
    product = ctc_hessian_product(scores, vector, TARGETS, FRAMES, from_logits=from_logits)
    np.testing.assert_array_equal(np.isnan(product), np.isnan(gradient))


@pytest.mark.parametrize(
    ("label", "frames", "length"), [(4, 6, 1), (0, 6, 1), (1, 7, 1), (1, 6, 2)]
)
def test_a_bad_label_or_length_spoils_only_its_sample(label, frames, length):
    scores, vector = batch()[:, :, :2]
    product = ctc_hessian_product(
        scores, vector, np.array([[label], [2]]), [frames, 6], [length, 1]
    )
    assert np.isnan(product[:, 0]).all()
    alone = ctc_hessian_product(scores[:, 1:], vector[:, 1:], [[2]])
    np.testing.assert_array_equal(product[:, 1:], alone)


def test_a_frame_that_is_masked_throughout():
    scores, vector = batch()[:, :, :1]
    for from_logits in (True, False):
        scores[2] = 0.0
        expected = ctc_hessian_product(scores, vector, [[1, 2]], from_logits=from_logits)
        for mask, factor in ((-3e38, 1), (-np.inf, 0)):
            scores[2] = mask
            product = ctc_hessian_product(scores, vector, [[1, 2]], from_logits=from_logits)
            np.testing.assert_allclose(product, factor * expected, atol=1e-14)


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3)])
def test_empty(shape):
    empty = np.zeros(shape, np.float32)
    assert ctc_hessian_product(empty, empty, [[1]] * shape[1]).shape == shape
