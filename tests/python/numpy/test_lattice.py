import numpy as np
import pytest

import alignloss
import enumeration
from lattice_paths import paths

RNNT = [(1, 0), (0, 1)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "steps", [RNNT, [(1, 1), (1, 0)], [(1, 0), (3, 0), (0, 1), (2, 1), (1, 0)], [(2, 1)]]
)
def test_against_all_paths(steps, dtype):
    random = np.random.default_rng(0)
    frames, labels = np.mgrid[:5, :4].reshape(2, -1)
    scores = random.normal(0, 2, (len(frames), 4, 4, len(steps))).astype(dtype)
    scores[random.random(scores.shape) < 0.1] = -np.inf
    for sample, frame_count, label_count in zip(scores, frames, labels):
        sample[frame_count:] = sample[:, label_count + 1 :] = np.nan
    loss, occupancy = alignloss.lattice_loss(scores, steps, frames, labels)
    assert loss.dtype == occupancy.dtype == dtype
    tolerance = 1e-6 if dtype == np.float32 else 1e-13
    for n, sample in enumerate(scores.astype(np.float64)):
        found = paths(steps, (0, 0), (frames[n], labels[n]))
        weighed = [(sum(sample[arc] for arc in path), path) for path in found]
        expected = enumeration.loss_and_occupancy(weighed, sample.shape)
        np.testing.assert_allclose(loss[n], expected[0], tolerance, tolerance)
        np.testing.assert_allclose(occupancy[n], expected[1], atol=tolerance)


def test_it_gives_the_transducer_loss():
    log_probs = np.log(np.random.default_rng(0).dirichlet([1] * 3, (2, 30, 9)))
    expected = alignloss.rnnt_loss(log_probs, np.full((2, 8), 2))
    np.testing.assert_allclose(alignloss.lattice_loss(log_probs[..., ::2], RNNT)[0], expected)
    loss, occupancy = alignloss.lattice_loss(log_probs[..., ::2].astype(np.float16), RNNT)
    assert loss.dtype == occupancy.dtype == np.float32
    np.testing.assert_allclose(occupancy[..., 0].sum(2), 1, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0],), "must be pairs"),
        (([(1, 0)],), "1 pairs, but the scores have 2 arcs"),
        (([(1, 0), (0, 0)],), "arc 1 has the step"),
        (([(1, 0), (1, 2)],), "arc 1 has the step"),
        (([(1, 0), (0.5, 1)],), "whole numbers"),
        ((RNNT, [4]), "input_lengths: sample 0 has length 4"),
        ((RNNT, [3], [2]), "target_lengths: sample 0 has length 2"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        alignloss.lattice_loss(np.zeros((1, 3, 2, 2)), *arguments)
