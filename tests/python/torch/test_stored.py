"""The pickles and programs in tests/stored, which earlier releases wrote."""

import pickle

import numpy as np
import pytest
import torch

import alignloss.torch.k2
from alignloss import reference
from conformance import STORED
from output_layers import Ctc, Transducer, assert_near

LABELS = ([[1, 2, 2], [3, 1, 0]], [6, 4], [3, 2])


def expected_ctc():
    logits = np.random.default_rng(0).standard_normal((6, 2, 5), np.float32)
    loss, gradient = reference.ctc_loss_and_grad(logits, *LABELS, blank=4)
    weights = 1 / (2 * np.array(LABELS[2]))
    return logits, loss @ weights, gradient * weights[:, None]


def expected_rnnt():
    logits = np.random.default_rng(0).standard_normal((2, 6, 4, 5), np.float32)
    options = {"blank": 4, "fastemit_lambda": 0.125, "delay_penalty": 0.0625}
    loss, gradient = reference.rnnt_loss_and_grad(logits, *LABELS, **options)
    return logits, loss.sum(), gradient.clip(-0.25, 0.25)


def expected_tdt():
    logits = np.random.default_rng(0).standard_normal((2, 6, 4, 8), np.float32)
    options = {"durations": [0, 1, 2], "blank": 4, "sigma": 0.0625}
    loss, gradient = reference.tdt_loss_and_grad(logits, *LABELS, **options)
    return logits, loss.sum(), gradient


def check(module, kind):
    logits, loss, gradient = {"ctc": expected_ctc, "rnnt": expected_rnnt, "tdt": expected_tdt}[
        kind
    ]()
    logits = torch.tensor(logits, requires_grad=True)
    result = module(logits, *map(torch.tensor, LABELS))
    result.backward()
    np.testing.assert_allclose(result.detach(), loss, 1e-6)
    np.testing.assert_allclose(logits.grad, gradient, atol=1e-6)


def stored(*patterns):
    paths = sorted(path for x in patterns for path in STORED.glob(f"*/torch/{x}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parts[-3]} {x.name}")


@stored("*.pickle")
def test_a_pickled_module_trains(path):
    module = pickle.loads(path.read_bytes())
    assert type(module) is getattr(alignloss.torch, f"{path.stem.upper()}Loss")
    check(module, path.stem)


@stored("*.torchscript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_module_trains(path):
    check(torch.jit.load(path), path.stem)


@stored("*_training.pt2", "*_inference.pt2")
def test_an_exported_program_trains(path):
    check(torch.export.load(path).module(), path.stem.split("_")[0])


def lattice(scores, _, *lengths):
    return alignloss.torch.lattice_loss(scores, [(1, 0), (0, 1)], *lengths)[0].sum()


def joiner(classes):
    return [(2, 6, 8), (2, 4, 8), (classes, 8), (classes,)]


@pytest.mark.parametrize(
    ("name", "shapes", "function", "options"),
    [
        ("linear_ctc", [(6, 2, 8), (5, 8), (5,)], Ctc.unfused, {"blank": 4}),
        (
            "linear_rnnt",
            joiner(5),
            Transducer.unfused,
            {"activation": "relu", "fastemit_lambda": 0.125},
        ),
        ("linear_tdt", joiner(8), Transducer.unfused, {"durations": [0, 1, 2], "sigma": 0.0625}),
        ("linear_dropout", joiner(5), Transducer.fused, {"dropout": 0.25}),
        ("lattice", [(2, 6, 4, 2)], lattice, {}),
        ("k2", [(2, 6, 4, 5)], alignloss.torch.rnnt_loss, {}),
    ],
)
def test_other_exported_programs_train(name, shapes, function, options):
    torch.manual_seed(0)
    step = Ctc(
        [torch.randn(x, requires_grad=True) for x in shapes], list(map(torch.tensor, LABELS))
    )
    program = torch.export.load(STORED / f"v2/torch/{name}.pt2").module()
    assert_near(step.results(program), step.results(function, **options))
