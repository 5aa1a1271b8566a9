"""The reference against what does not depend on it: fixtures, enumeration, finite differences."""

import numpy as np
import pytest

import alignloss
import conformance
import enumeration
from alignloss import reference
from conformance import random_case

PATHS = {"ctc": enumeration.ctc_paths, "rnnt": enumeration.rnnt_paths, "tdt": enumeration.tdt_paths}


@pytest.mark.parametrize(
    "case", [case for case in conformance.cases(*PATHS) if case.recorded], ids=str
)
def test_recorded_answers(case):
    case.check(*case.run(reference))


@pytest.mark.parametrize("module", [reference, alignloss])
def test_the_recorded_losses_of_real_speech(module):
    recorded = np.load(conformance.FIXTURES / "speech.npz")["loss"]
    loss, _ = conformance.speech().astype(np.float64).run(module)
    np.testing.assert_allclose(loss, recorded, 1e-9)


@pytest.mark.parametrize("module", [reference, alignloss])
def test_mindspore_fixture(module):
    table = conformance.PUBLISHED["mindspore"]
    labels = (table[key] for key in ("targets", "input_lengths", "target_lengths"))
    loss, gradient = module.ctc_loss_and_grad(np.float32(table["logits"]), *labels)
    weights = 1 / (3 * np.array(table["target_lengths"]))
    np.testing.assert_allclose(loss @ weights, table["loss"], atol=1e-4)
    np.testing.assert_allclose(gradient * weights[:, None], table["gradient"], atol=1e-5)


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("frames", [1, 2, 3, 5])
@pytest.mark.parametrize("labels", [0, 1, 2, 4])
def test_against_every_path(kind, frames, labels):
    case = random_case(kind, 6, frames, 3, labels, blank=frames % 3).astype(np.float64)
    case.scores[-1, 0, ..., case.blank] = -np.inf
    loss, gradient = case.replace(from_logits=False).run(reference)
    for n, scores in enumerate(case.scores):
        paths = PATHS[kind](scores, case.targets[n], case.blank, **case.options)
        want_loss, occupancy = enumeration.loss_and_occupancy(paths, scores.shape)
        np.testing.assert_allclose(loss[n], want_loss, atol=1e-12)
        np.testing.assert_allclose(gradient[n], -occupancy, atol=1e-12)


@pytest.mark.parametrize("durations", [(1,), (0, 2), (2, 3), (0, 1, 9)])
@pytest.mark.parametrize("module", [reference, alignloss])
def test_other_durations_against_every_path(module, durations):
    case = random_case("tdt", 1, 6, 3, 2, durations=durations).astype(np.float64)
    paths = enumeration.tdt_paths(case.scores[0], case.targets[0], 0, **case.options)
    loss, occupancy = enumeration.loss_and_occupancy(paths, case.scores[0].shape)
    expected = np.array([loss]), -occupancy[None]
    case.check(*case.replace(from_logits=False).run(module), expected=expected)


def test_a_wildcard_is_an_appended_column():
    case = random_case("ctc", 2, 7, 3, 3).astype(np.float64).replace(from_logits=False)
    scores = np.pad(case.scores, ((0, 0), (0, 0), (0, 1)), constant_values=-0.3)
    targets = np.array([[3, 1, 3], [2, 3, 3]])
    loss, gradient = case.replace(scores=scores, targets=targets).run(reference)
    wild = case.replace(targets=np.where(targets == 3, 99, targets))
    results = wild.run(reference, wildcard=99, wildcard_log_prob=-0.3)
    case.check(*results, expected=(loss, gradient[..., :3]))


def test_an_unknown_kind_of_case_is_refused():
    with pytest.raises(ValueError, match="'ctcc' is none of"):
        random_case("ctcc", 1, 2, 3, 1)


def test_streaming_options_against_every_path():
    case = random_case("rnnt", 1, 4, 3, 3).astype(np.float64).replace(from_logits=False)
    loss, gradient = case.run(reference, fastemit_lambda=0.5, delay_penalty=0.3)
    paths = [
        (log_prob + sum(0.3 * (1.5 - t) for t, _, label in arcs if label != 0), arcs)
        for log_prob, arcs in enumeration.rnnt_paths(case.scores[0], case.targets[0], 0)
    ]
    want_loss, occupancy = enumeration.loss_and_occupancy(paths, case.scores[0].shape)
    np.testing.assert_allclose(loss, want_loss, atol=1e-12)
    np.testing.assert_allclose(gradient[0], -occupancy * [1, 1.5, 1.5], atol=1e-12)


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("from_logits", [True, False])
def test_against_finite_differences(kind, from_logits):
    case = random_case(kind, 2, 6, 4, 2, ragged=True).astype(np.float64)
    case = case.replace(from_logits=from_logits)
    slopes = np.zeros_like(case.scores)
    for index in np.ndindex(case.scores.shape):
        step = np.zeros_like(case.scores)
        step[index] = 1e-5
        up, down = (case.replace(scores=case.scores + s).run(reference)[0] for s in (step, -step))
        slopes[index] = (up - down).sum() / 2e-5
    np.testing.assert_allclose(case.run(reference)[1], slopes, atol=1e-8)
