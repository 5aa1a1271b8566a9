"""The pickles and programs in tests/stored, which earlier releases wrote."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import alignloss.torch.k2
from alignloss import reference
from conformance import STORED
from output_layers import Ctc, Transducer, assert_near

LABELS = ([[1, 2, 2], [3, 1, 0]], [6, 4], [3, 2])
STREAMING = {"fastemit_lambda": 0.125, "delay_penalty": 0.0625}


def opened(path):
    """On Windows, PyTorch cannot open a path with letters that the code page lacks."""
    return io.BytesIO(path.read_bytes())


def expected_ctc():
    logits = np.random.default_rng(0).standard_normal((6, 2, 5), np.float32)
    loss, gradient = reference.ctc_loss_and_grad(logits, *LABELS, blank=4)
    weights = 1 / (2 * np.array(LABELS[2]))
    return logits, loss @ weights, gradient * weights[:, None]


def expected_rnnt():
    logits = np.random.default_rng(0).standard_normal((2, 6, 4, 5), np.float32)
    loss, gradient = reference.rnnt_loss_and_grad(logits, *LABELS, blank=4, **STREAMING)
    return logits, loss.sum(), gradient.clip(-0.25, 0.25)


def expected_tdt(**options):
    logits = np.random.default_rng(0).standard_normal((2, 6, 4, 8), np.float32)
    options |= {"durations": [0, 1, 2], "blank": 4, "sigma": 0.0625}
    loss, gradient = reference.tdt_loss_and_grad(logits, *LABELS, **options)
    return logits, loss.sum(), gradient


def check(module, path):
    kind = path.stem.split("_")[0]
    options = STREAMING if kind == "tdt" and path.parts[-3] != "v2" else {}
    expected = {"ctc": expected_ctc, "rnnt": expected_rnnt, "tdt": expected_tdt}[kind]
    logits, loss, gradient = expected(**options)
    logits = torch.tensor(logits, requires_grad=True)
    result = module(logits, *map(torch.tensor, LABELS))
    result.backward()
    np.testing.assert_allclose(result.detach(), loss, 1e-6)
    np.testing.assert_allclose(logits.grad, gradient, atol=1e-6)


def stored(*patterns):
    paths = sorted(path for x in patterns for path in STORED.glob(f"*/torch/{x}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parts[-3]} {x.name}")


@stored("ctc.pickle", "rnnt.pickle", "tdt.pickle")
def test_a_pickled_module_trains(path):
    module = pickle.loads(path.read_bytes())
    assert type(module) is getattr(alignloss.torch, f"{path.stem.upper()}Loss")
    check(module, path)


@stored("*.torchscript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_module_trains(path):
    check(torch.jit.load(opened(path)), path)


@stored("*_training.pt2", "*_inference.pt2")
def test_an_exported_program_trains(path):
    check(torch.export.load(opened(path)).module(), path)


def lattice(scores, _, *lengths):
    return alignloss.torch.lattice_loss(scores, [(1, 0), (0, 1)], *lengths)[0].sum()


def best_path(scores, _, *lengths):
    return alignloss.torch.lattice_align(scores, [(1, 0), (0, 1)], *lengths)[0].sum()


def additive(am, lm, *labels):
    return alignloss.torch.rnnt_loss(am[:, :, None] + lm[:, None], *labels)


def leaky(encoded, predicted, weight, bias, *labels, **options):
    hidden = F.leaky_relu(encoded[:, :, None] + predicted[:, None], 0.25)
    return alignloss.torch.rnnt_loss(F.linear(hidden, weight, bias), *labels, **options)


def joiner(classes):
    return [(2, 6, 8), (2, 4, 8), (classes, 8), (classes,)]


TDT = {"durations": [0, 1, 2], "sigma": 0.0625}
# Each program's differentiable inputs, and a function and its options that give the same.
PROGRAMS = {
    "v2/linear_ctc": ([(6, 2, 8), (5, 8), (5,)], Ctc.unfused, {"blank": 4}),
    "v2/linear_rnnt": (
        joiner(5),
        Transducer.unfused,
        {"activation": "relu", "fastemit_lambda": 0.125},
    ),
    "v2/linear_tdt": (joiner(8), Transducer.unfused, TDT),
    "v2/linear_dropout": (joiner(5), Transducer.fused, {"dropout": 0.25}),
    "v2/lattice": ([(2, 6, 4, 2)], lattice, {}),
    "v2/k2": ([(2, 6, 4, 5)], alignloss.torch.rnnt_loss, {}),
    "v3/linear_rnnt_each": (joiner(5), leaky, {"reduction": "none"}),
    "v3/linear_rnnt_sum": (joiner(5), leaky, {"reduction": "sum"} | STREAMING),
    "v3/linear_tdt_mean": (joiner(8), Transducer.unfused, {"activation": "silu"} | TDT),
    "v3/linear_dropout_mean": (joiner(5), Transducer.fused, {"dropout": 0.25}),
    # Only its encoder's output wanted a gradient when it was exported.
    "v3/linear_frozen_mean": (joiner(5), Transducer.unfused, {}),
    "v3/k2_simple": ([(2, 6, 5), (2, 4, 5)], additive, {}),
    "v3/lattice_align": ([(2, 6, 4, 2)], best_path, {}),
}


def step_of(shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(x, requires_grad=True) for x in shapes]
    return Ctc(inputs, list(map(torch.tensor, LABELS)))


def load(name):
    return torch.export.load(opened(STORED / f"{name.replace('/', '/torch/')}.pt2")).module()


@pytest.mark.parametrize("name", PROGRAMS)
def test_other_exported_programs_train(name):
    shapes, function, options = PROGRAMS[name]
    step = step_of(shapes)
    assert_near(step.results(load(name)), step.results(function, **options))


@pytest.mark.filterwarnings("ignore:alignloss")
def test_a_program_exported_under_install_takes_a_label_that_is_the_blank():
    log_probs = torch.tensor(expected_ctc()[0]).log_softmax(2)
    labels = list(map(torch.tensor, LABELS))
    expected = F.ctc_loss(log_probs, *labels, blank=1)
    torch.testing.assert_close(load("v3/installed_ctc")(log_probs, *labels), expected)


def test_an_exported_maximum_path():
    value = torch.tensor([[[1.0, 1, 0], [0, 0, 1]]])
    assert torch.equal(load("v3/maximum_path")(value, torch.ones(1, 2, 3)), value)


class Model(torch.nn.Module):
    """The stored pickle names this class and the next."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.joiner, self.loss = Joiner(), alignloss.torch.RNNTLoss()

    def forward(self, encoded, predicted, *labels):
        return self.loss(self.joiner(encoded, predicted), *labels)


class Joiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.output = torch.nn.Linear(8, 5)

    def forward(self, encoded, predicted):
        return self.output(torch.tanh(encoded[:, :, None] + predicted[:, None]))


def test_a_pickled_fused_model_trains_and_can_be_fused_again():
    model = torch.load(STORED / "v3/torch/fused_model.pt", weights_only=False)
    step, layer = step_of(joiner(5)[:2]), model.joiner.output
    expected = step.results(
        lambda encoded, predicted, *labels: Transducer.unfused(
            encoded, predicted, layer.weight, layer.bias, *labels
        )
    )
    assert_near(step.results(model), expected)
    alignloss.torch.fuse(model.joiner)
    assert_near(step.results(model), expected)
    assert alignloss.torch.fuse_status(model).fused == 1


def test_pickled_alignments():
    alignment, spans = pickle.loads((STORED / "v3/torch/alignments.pickle").read_bytes())
    logits = torch.tensor(expected_rnnt()[0])
    assert type(alignment) is alignloss.TransducerAlignment
    torch.testing.assert_close(
        alignment, alignloss.torch.rnnt_align(logits, *map(torch.tensor, LABELS))
    )
    assert spans == [alignloss.torch.TokenSpan(1, 1, 3, 0.5), alignloss.torch.TokenSpan(2, 4, 5, 1)]
