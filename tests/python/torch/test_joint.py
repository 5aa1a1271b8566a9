import numpy as np
import pytest
import torch

from alignloss.torch import joint_rnnt_loss, rnnt_loss
from alignloss.torch._fused.layer import CHUNK_BYTES
from conformance import random_case

CASE = random_case("rnnt", 3, 12, 6, 4, ragged=True, blank=5)
LABELS = [torch.tensor(x) for x in (CASE.targets, CASE.input_lengths, CASE.target_lengths)]


class Joiner(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 6)
        )
        self.encoder_out = torch.nn.Parameter(torch.randn(3, 12, 8))
        self.predictor_out = torch.nn.Parameter(torch.randn(3, 5, 8))

    def join(self, encoder, predictor):
        return self.layers(encoder + predictor)

    def in_chunks(self, join=None, **options):
        inputs = (self.encoder_out, self.predictor_out, *LABELS)
        return joint_rnnt_loss(join or self.join, *inputs, **options)

    def whole(self, splits=12, **options):
        chunks = self.encoder_out[:, :, None].split(splits, 1)
        logits = torch.cat([self.join(chunk, self.predictor_out[:, None]) for chunk in chunks], 1)
        return rnnt_loss(logits, *LABELS, **options)

    def results(self, function, **options):
        torch.manual_seed(1)
        loss = function(**options)
        weights = torch.arange(1, 1 + loss.numel()).view(loss.shape)
        return loss, *torch.autograd.grad(loss, list(self.parameters()), weights)


@pytest.mark.parametrize("splits", [None, [12], [1] * 12, (5, 1, 6)])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sum", "fastemit_lambda": 0.1, "delay_penalty": 0.1}],
)
def test_matches_the_whole_computation(splits, options):
    model = Joiner().double()
    result = model.results(model.in_chunks, splits=splits, **options)
    torch.testing.assert_close(result, model.results(model.whole, **options), rtol=0, atol=1e-10)


def test_replays_dropout():
    model = Joiner(dropout=0.5)
    expected = model.results(model.whole, splits=[5, 7])
    torch.testing.assert_close(model.results(model.in_chunks, splits=[5, 7]), expected)


def test_replays_autocast():
    model = Joiner()
    autocast = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
    expected = model.results(autocast(model.whole), splits=[5, 7])
    result = model.results(torch.autocast("cpu", torch.bfloat16)(model.in_chunks), splits=[5, 7])
    torch.testing.assert_close(result, expected)
    assert result[0] != model.whole()


def test_picks_chunks_within_its_budget(monkeypatch):
    model, frames = Joiner(), []
    monkeypatch.setitem(CHUNK_BYTES, "cpu", (0, 4 * model.predictor_out.nbytes))

    def join(encoder, predictor):
        assert (encoder.shape[2], predictor.shape[1]) == (1, 1)
        frames.append(encoder.shape[1])
        return model.join(encoder, predictor)

    with torch.no_grad():
        torch.testing.assert_close(model.in_chunks(join), model.whole())
    assert frames == [1, 4, 4, 3]


def test_trains_a_joiner_whose_inputs_are_frozen():
    model = Joiner()
    expected = torch.autograd.grad(model.whole(), model.layers[2].weight)
    model.encoder_out.requires_grad = model.predictor_out.requires_grad = False
    model.in_chunks().backward()
    torch.testing.assert_close(model.layers[2].weight.grad, *expected)


def test_without_frames():
    inputs = (torch.zeros(2, 0, 4, requires_grad=True), torch.zeros(2, 2, 4), torch.zeros(2, 1))
    loss = joint_rnnt_loss(torch.add, *inputs, (0, 0), (0, 1), reduction="none")
    loss.sum().backward()
    assert loss.tolist() == [0, np.inf]


@pytest.mark.parametrize("splits", [[5, 5], [13, -1], [12, 0], []])
def test_refuses_bad_splits(splits):
    with pytest.raises(ValueError, match=r"splits is .* sum to the 12 frames"):
        Joiner().in_chunks(splits=splits)


def test_refuses_a_joiner_that_does_not_broadcast():
    with pytest.raises(ValueError, match=r"joiner's output is .*\(3, 1, 1, 8\).*\(3, 1, 5, 8\)"):
        Joiner().in_chunks(lambda encoder, predictor: encoder)


def test_refuses_a_second_derivative():
    model = Joiner()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model.in_chunks(), model.encoder_out, create_graph=True)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_padding_touches_nothing(junk):
    model = Joiner()

    def join(encoder, predictor):  # Zeros would make it NaN too.
        return model.join(encoder / encoder.norm(dim=-1, keepdim=True), predictor)

    labels = (LABELS[0], (12, 7, 0), (4, 1, 0))
    sides = (model.encoder_out, model.predictor_out)
    expected = model.results(
        lambda: rnnt_loss(join(sides[0][:, :, None], sides[1][:, None]), *labels)
    )
    with torch.no_grad():
        sides[0][1, 7:] = sides[0][2] = sides[1][1, 2:] = sides[1][2] = junk
    result = model.results(lambda: joint_rnnt_loss(join, *sides, *labels))
    torch.testing.assert_close(result, expected)


def test_refuses_lengths_of_another_batch():
    model = Joiner()
    with pytest.raises(ValueError, match=r"logit_lengths has shape \(2,\)"):
        joint_rnnt_loss(model.join, model.encoder_out, model.predictor_out, LABELS[0], (3, 4), 1)


def test_in_a_compiled_model():
    model = Joiner()
    compiled = torch.compile(lambda: 2 * model.in_chunks(), backend="aot_eager")
    torch.testing.assert_close(model.results(compiled), model.results(lambda: 2 * model.whole()))


@pytest.mark.parametrize("place", range(3))
def test_labels_may_change_between_the_passes(place):
    model, labels = Joiner(), [x.clone() for x in LABELS]
    expected = torch.autograd.grad(model.whole(), model.encoder_out)
    loss = joint_rnnt_loss(model.join, model.encoder_out, model.predictor_out, *labels)
    labels[place].fill_(1)
    torch.testing.assert_close(torch.autograd.grad(loss, model.encoder_out), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[2].weight.data.mul_(1.01),
        lambda model: model.layers[2].bias.data[3].sub_(0.01),
        lambda model: model.eval(),
    ],
)
def test_a_joiner_that_changes_between_the_passes_is_an_error(change):
    model = Joiner(dropout=0.1)
    loss = model.in_chunks()
    change(model)
    with pytest.raises(RuntimeError):
        loss.backward()
    assert model.layers[2].weight.grad is None


def test_so_is_one_with_a_generator_of_its_own():
    model, generator = Joiner(), torch.Generator().manual_seed(0)
    loss = model.in_chunks(
        lambda e, p: model.join(e * (torch.rand(e.shape, generator=generator) > 0.1), p)
    )
    with pytest.raises(RuntimeError, match="gives other logits in the backward pass"):
        loss.backward()


def test_batch_normalisation_is_refused_unless_its_statistics_are_fixed():
    model, norm = Joiner(), torch.nn.BatchNorm2d(8)
    model.join = lambda e, p: model.layers(norm((e + p).transpose(1, 3)).transpose(1, 3))
    with pytest.raises(ValueError, match="batch normalisation"):
        model.in_chunks()
    assert not norm.running_mean.any()
    norm.eval()
    torch.testing.assert_close(model.results(model.in_chunks), model.results(model.whole))
