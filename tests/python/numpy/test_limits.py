"""Sizes past docs/limits.md, and lengths that are shares, in every NumPy function."""

import functools
import itertools

import numpy as np
import pytest

import alignloss
from limits import TOO_MANY, little_memory

CTC = [
    alignloss.ctc_loss,
    alignloss.ctc_loss_and_grad,
    alignloss.ctc_align,
    alignloss.ctc_posteriors,
    alignloss.ctc_diagnose,
]
TRANSDUCERS = [
    alignloss.rnnt_loss_and_grad,
    functools.partial(alignloss.tdt_loss, durations=[1]),
    lambda scores, _, *lengths: alignloss.lattice_loss(scores, [(1, 0), (0, 1), (1, 1)], *lengths),
]


def same(value, *shape):
    return np.broadcast_to(value, shape)


def arguments(samples=2, frames=4, classes=3, labels=2, is_ctc=True):
    shape = (frames, samples, classes) if is_ctc else (samples, frames, labels + 1, classes)
    return same(np.float32(0), *shape), same(1, samples, labels), same(2, samples), same(1, samples)


@pytest.mark.parametrize("function", CTC + TRANSDUCERS)
@pytest.mark.parametrize(
    "sizes",
    [
        *({name: TOO_MANY} for name in ("samples", "frames", "classes", "labels")),
        {"samples": 2**10, "frames": 2**20, "labels": 2**20},
    ],
    ids=str,
)
def test_a_size_past_the_limit_is_refused_before_any_copy(function, sizes):
    with little_memory(), pytest.raises(ValueError, match=r"107374182[56]|2\^48"):
        function(*arguments(**sizes, is_ctc=function in CTC))


@pytest.mark.parametrize("function", CTC)
@pytest.mark.parametrize("targets", [same(1, TOO_MANY), [range(TOO_MANY), [1]]])
def test_so_are_other_forms_of_targets(function, targets):
    scores, _, *lengths = arguments()
    with little_memory(), pytest.raises(ValueError, match="1073741825"):
        function(scores, targets, *lengths)


@pytest.mark.parametrize("endless", [range(10**9), same(1, 10**9), itertools.count()])
def test_so_are_endless_options_and_lengths(endless):
    scores, *labels = arguments(is_ctc=False)
    with little_memory():
        with pytest.raises(
            ValueError, match=r"durations has .* entries, but must have from 1 to 32"
        ):
            alignloss.tdt_loss(scores, *labels, durations=endless)
        with pytest.raises(ValueError, match=r"steps has .* entries"):
            alignloss.lattice_loss(scores, endless)
        with pytest.raises(ValueError, match="input_lengths has"):
            alignloss.rnnt_loss(scores, labels[0], endless)


@pytest.mark.parametrize("function", CTC[:-1] + TRANSDUCERS)
@pytest.mark.parametrize("shares", [[1.0, 1.0], [1.0, 0.5], [0.75, 0.0]])
def test_lengths_that_are_shares_are_refused(function, shares):
    scores, targets, _, counts = arguments(is_ctc=function in CTC)
    with pytest.raises(ValueError, match=r"input_lengths is floating point .* relative lengths"):
        function(scores, targets, shares, counts)


def test_shares_are_a_finding_and_are_not_decoded():
    scores, targets, _, counts = arguments()
    (finding,) = alignloss.ctc_diagnose(scores, targets, [1.0, 1.0], counts)
    assert finding.sample is None and "relative lengths" in str(finding)
    with pytest.raises(ValueError, match="relative lengths"):
        alignloss.ctc_greedy_decode(scores, [1.0, 1.0])


@pytest.mark.parametrize(("frames", "lengths"), [(4, [1, 1]), (1, [1.0, 1.0]), (4, [1.0, 2.0])])
def test_a_length_that_can_only_mean_one_frame_is_taken(frames, lengths):
    scores, targets, _, _ = arguments(frames=frames)
    assert alignloss.ctc_loss(scores, targets, lengths, [1.0, 1.0])[0] == pytest.approx(np.log(3))
