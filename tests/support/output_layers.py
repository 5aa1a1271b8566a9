"""Inputs for the losses that own their output layer, and the computations that they replace."""

import dataclasses

import torch
import torch.nn.functional as F

import alignloss.torch
from alignloss.torch._fused.layer import OutputLayer
from alignloss.torch._fused.transducer import batch

LONG = {"frames": (60, 41, 3), "labels": (20, 9, 0), "classes": 30, "width": 32}


@dataclasses.dataclass
class Step:
    inputs: list  # The differentiable ones, with weight and bias last.
    labels: list

    def to(self, *where):
        inputs = [x if x is None else x.detach().to(*where).requires_grad_() for x in self.inputs]
        return dataclasses.replace(self, inputs=inputs)

    def results(self, function=None, **options):
        """The loss and the gradients, for an upstream gradient of both signs."""
        torch.manual_seed(1)
        loss = (self.fused if function is None else function)(*self.inputs, *self.labels, **options)
        upstream = torch.linspace(-2, 3, loss.numel()).view(loss.shape).to(loss)
        wanted = [x for x in self.inputs if x is not None and x.requires_grad]
        return loss.detach(), *torch.autograd.grad(loss, wanted, upstream)

    def check(self, tolerance=2e-5, **options):
        expected = self.results(self.unfused, **options)
        assert_near(self.results(**options), expected, tolerance)


def assert_near(results, expected, tolerance=2e-5):
    torch.testing.assert_close(results[0], expected[0], rtol=tolerance / 10, atol=tolerance)
    for result, exact in zip(results[1:], expected[1:], strict=True):
        assert (result.dtype, result.shape) == (exact.dtype, exact.shape)
        assert (result - exact).double().norm() <= tolerance * exact.double().norm()


class Ctc(Step):
    fused = staticmethod(alignloss.torch.linear_ctc_loss)

    @staticmethod
    def unfused(hidden, weight, bias, *labels, **options):
        logits = F.linear(hidden, weight, bias)
        return alignloss.torch.ctc_loss(logits, *labels, from_logits=True, **options)


class Transducer(Step):
    fused = staticmethod(alignloss.torch.linear_rnnt_loss)

    @staticmethod
    def unfused(encoded, predicted, weight, bias, *labels, activation="tanh", mask=1, **options):
        hidden = getattr(F, activation)(encoded[:, :, None] + predicted[:, None]) * mask
        loss = alignloss.torch.tdt_loss if "durations" in options else alignloss.torch.rnnt_loss
        return loss(F.linear(hidden, weight, bias), *labels, **options)


def ctc(frames=(12, 9, 5), labels=(4, 0, 2), classes=11, width=8):
    return _random(Ctc, [(max(frames, default=0), len(frames))], frames, labels, classes, width)


def transducer(frames=(12, 9, 5), labels=(4, 0, 2), classes=11, width=8):
    sides = [(len(frames), max(frames, default=0)), (len(frames), max(labels, default=0) + 1)]
    return _random(Transducer, sides, frames, labels, classes, width)


def _random(kind, sides, frames, labels, classes, width):
    """The labels leave out class 0 and the last four, for blanks and durations."""
    torch.manual_seed(0)
    inputs = [torch.randn(*side, width) for side in sides]
    inputs += [torch.randn(classes, width) / width**0.5, torch.randn(classes)]
    targets = torch.randint(1, classes - 4, (len(frames), max(labels, default=0)))
    return kind(inputs, [targets, *(torch.tensor(x).long() for x in (frames, labels))]).to("cpu")


def sharp(margin, **sizes):
    """Label u is due in frame 3u + 1. Unit 0 raises the blank before then, and unit c class c."""
    step = transducer(**LONG | sizes)
    encoded, predicted, weight, bias = (x.data.mul_(0.1) for x in step.inputs)
    step.labels[0] = (step.labels[0] - 1) % (weight.shape[1] - 2) + 1
    encoded[:, :, 0] = -8 * torch.arange(encoded.shape[1])
    predicted[:, :, 0] = 8 * (3 * torch.arange(predicted.shape[1]) + 0.5)
    predicted[:, :-1].scatter_(2, step.labels[0][:, :, None], 3)
    weight[:, 0] = 0
    weight.diagonal()[1:-1] = weight[-1, 0] = bias[-1] = margin
    return step


def misleading():
    """Another class takes the frames where labels are due, which the bounds cannot see."""
    step = sharp(10)
    encoded, _, weight, bias = (x.data for x in step.inputs)
    encoded[:, :, -1] = -5
    encoded[:, :30, -1] = 5
    weight[-2, -1] = 40
    weight[-3, -1] = -40
    bias[-3:-1] = torch.tensor([-80, 0])
    return step


def always_bound(monkeypatch):
    monkeypatch.setattr(batch, "_BOUNDS_FROM_TOKENS", 3)
    monkeypatch.setattr(batch, "_BOUNDS_FROM_SAMPLE_WORK", 0)
    monkeypatch.setattr(batch, "_BOUNDS_FROM_GPU_WORK", 0)


def count_rows(monkeypatch):
    """A list that receives the number of rows in each product that makes logits."""
    counts, multiply = [], OutputLayer.logits
    monkeypatch.setattr(
        OutputLayer,
        "logits",
        lambda self, x, *out: counts.append(len(x)) or multiply(self, x, *out),
    )
    return counts
