"""Sizes past docs/limits.md, in every PyTorch function."""

from types import SimpleNamespace

import pytest
import torch

import alignloss.torch as ours
from alignloss.torch import k2
from limits import TOO_MANY, little_memory
from torch_cases import installed


def zeros(*shape):
    return torch.zeros(()).expand(shape).requires_grad_()


def ones(*shape):
    return torch.ones((), dtype=torch.int64).expand(shape)


def under_install(s):
    with installed():
        torch.nn.functional.ctc_loss(zeros(s.T, s.N, s.C), *s.labels)


FUNCTIONS = {
    "ctc": lambda s: ours.ctc_loss(zeros(s.T, s.N, s.C), *s.labels),
    "installed": under_install,
    "ctc_backend": lambda s: ours.ctc_backend(zeros(s.T, s.N, s.C), *s.labels),
    "align": lambda s: ours.forced_align(zeros(s.N, s.T, s.C), *s.labels),
    "rnnt": lambda s: ours.rnnt_loss(s.logits, *s.labels),
    "tdt": lambda s: ours.tdt_loss(s.logits, *s.labels, durations=[1]),
    "lattice": lambda s: ours.lattice_loss(s.logits, [(1, 0), (0, 1), (1, 1)]),
    "linear_ctc": lambda s: ours.linear_ctc_loss(
        zeros(s.T, s.N, 2), zeros(s.C, 2), None, *s.labels
    ),
    "linear_rnnt": lambda s: ours.linear_rnnt_loss(
        *s.sides, zeros(s.C, 2), None, *s.labels, dropout=0.1
    ),
    "joint": lambda s: ours.joint_rnnt_loss(
        lambda e, p: zeros(s.N, e.shape[1], s.U + 1, s.C), *s.sides, *s.labels
    ),
    "k2": lambda s: k2.rnnt_loss(s.logits, s.labels[0], 0),
    "k2 simple": lambda s: k2.rnnt_loss_simple(
        zeros(s.N, s.U + 1, s.C), zeros(s.N, s.T, s.C), s.labels[0], 0
    ),
    "k2 pruned": lambda s: k2.rnnt_loss_pruned(
        zeros(s.N, s.T, 1, s.C), s.labels[0], ones(s.N, s.T, 1), 0
    ),
    "k2 pruning": lambda s: k2.do_rnnt_pruning(
        zeros(s.N, s.T, s.C), zeros(s.N, s.U + 1, s.C), ones(s.N, s.T, 1)
    ),
}


def sizes(N=2, T=4, U=2, C=3):
    s = SimpleNamespace(N=N, T=T, U=U, C=C, labels=(ones(N, U), ones(N), ones(N)))
    s.logits, s.sides = zeros(N, T, U + 1, C), (zeros(N, T, 2), zeros(N, U + 1, 2))
    return s


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "large", [*({axis: TOO_MANY} for axis in "NTUC"), {"N": 2**10, "T": 2**20, "U": 2**20}], ids=str
)
def test_a_size_past_the_limit_is_refused_before_any_copy(name, large):
    with little_memory(), pytest.raises(ValueError, match=r"107374182[56]|2\^48"):
        FUNCTIONS[name](sizes(**large))


@pytest.mark.parametrize("name", ["ctc", "align", "rnnt", "linear_ctc", "linear_rnnt", "joint"])
@pytest.mark.parametrize("lengths", [ones(TOO_MANY), ones(TOO_MANY, 2), range(TOO_MANY)])
def test_so_are_too_many_lengths(name, lengths):
    s = sizes()
    s.labels = (s.labels[0], lengths, s.labels[2])
    with little_memory(), pytest.raises(ValueError, match=r"_lengths has shape \(1073741825,"):
        FUNCTIONS[name](s)


def test_so_are_endless_options():
    s, endless = sizes(), range(10**9)
    for call in (
        lambda: ours.TDTLoss(endless),
        lambda: ours.tdt_loss(s.logits, *s.labels, durations=endless),
        lambda: ours.linear_rnnt_loss(*s.sides, zeros(3, 2), None, *s.labels, durations=endless),
        lambda: ours.joint_rnnt_loss(torch.add, *s.sides, *s.labels, splits=endless),
    ):
        with little_memory(), pytest.raises(ValueError, match="1000000000"):
            call()


@pytest.mark.parametrize("name", ["align", "linear_ctc", "linear_rnnt", "joint"])
def test_lengths_that_are_shares_are_refused(name):
    s = sizes()
    s.labels = (s.labels[0], torch.ones(2), s.labels[2])
    with pytest.raises(ValueError, match="relative lengths"):
        FUNCTIONS[name](s)
