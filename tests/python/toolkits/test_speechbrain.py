"""SpeechBrain's own modules and `Brain`, against its own kernels in Numba's simulator."""

import copy
import sys
from pathlib import Path

import pytest
import speechbrain
import torch
from hyperpyyaml import load_hyperpyyaml
from torch.utils.data import DataLoader

import alignloss.speechbrain
from alignloss.torch import fuse_status
from output_layers import assert_near
from running import as_under_run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RECIPE = """
encoder: !new:speechbrain.nnet.linear.Linear {input_size: 3, n_neurons: 6}
predictor: !new:speechbrain.nnet.embedding.Embedding {num_embeddings: 5, embedding_dim: 6}
joint: !new:speechbrain.nnet.transducer.transducer_joint.Transducer_joint {joint: sum}
output: !new:speechbrain.nnet.linear.Linear {input_size: 6, n_neurons: 5, bias: False}
cost: !name:speechbrain.nnet.losses.transducer_loss {blank_index: 0}
"""
if speechbrain.__version__.startswith("1.0."):  # CI runs this file on that version too.
    RECIPE = RECIPE.replace("blank_index: 0", "blank_index: 0, use_torchaudio: False")
FEATURES = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
TOKENS, SHARES = torch.tensor([[1, 4], [2, 0]]), (torch.tensor([1, 0.75]), torch.tensor([1, 0.5]))


@pytest.fixture(autouse=True)
def ends_uninstalled():
    yield
    alignloss.speechbrain.uninstall()


class Brain(speechbrain.Brain):
    def compute_forward(self, batch, stage):
        encoded = self.modules.encoder(batch[0])
        predicted = self.modules.predictor(torch.nn.functional.pad(batch[1], (1, 0)))
        return self.modules.output(self.modules.joint(encoded.unsqueeze(2), predicted.unsqueeze(1)))

    def compute_objectives(self, logits, batch, stage):
        loss = self.hparams.cost(logits, batch[1], *SHARES, reduction=self.hparams.reduction)
        self.losses.append(loss.detach())
        return loss @ torch.tensor([1.0, 3.0]) if loss.dim() else loss


def recipe(reduction="mean"):
    torch.manual_seed(0)
    *modules, cost = load_hyperpyyaml(RECIPE).items()
    settings = dict([cost], reduction=reduction)
    options = {"device": "cpu", "noprogressbar": True}
    return Brain(dict(modules), lambda x: torch.optim.SGD(x, 0.05), settings, options)


def train(brain):
    brain.losses, before = [], copy.deepcopy(list(brain.modules.parameters()))
    brain.fit(range(1), *(DataLoader([(FEATURES, TOKENS)] * n, batch_size=None) for n in (2, 1)))
    moves = (x - y for x, y in zip(brain.modules.parameters(), before))
    return torch.stack(brain.losses), *moves


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_recipe_trains_as_before_and_is_fused(reduction):
    expected, brain = train(recipe(reduction)), recipe(reduction)
    alignloss.speechbrain.install()
    with as_under_run("strict") as lines:
        assert_near(train(brain), expected, 1e-4)
    loss = "SpeechBrain's Numba transducer loss"
    assert lines == [f"took over {loss} on cpu. Its layer, in Transducer_joint, is fused."]
    assert (fuse_status(brain.modules).fused, fuse_status(brain.modules).computed) == (3, 0)


def test_run_says_that_a_joiner_that_concatenates_is_not_fused():
    brain = recipe()
    brain.modules.joint.joint, brain.modules["output"] = "concat", torch.nn.Linear(12, 5)
    alignloss.speechbrain.install()
    with as_under_run() as lines:
        train(brain)
    assert len(lines) == 1 and "in Transducer_joint, is not fused, as" in lines[0]


def test_a_version_that_scales_its_loss_otherwise_is_left_alone(monkeypatch, tmp_path):
    name = alignloss.speechbrain._module_of_the_kernels().replace(".", "/") + ".py"
    source = (Path(speechbrain.__path__[0]).parent / name).read_text()
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(source.replace("/ T[b]", ""))
    monkeypatch.setattr(speechbrain, "__path__", [str(tmp_path / "speechbrain")])
    before = torch.ctc_loss
    with pytest.warns(UserWarning, match="SpeechBrain .* is left as it is") as said:
        alignloss.speechbrain.install()
    assert len(said) == 1 and torch.ctc_loss is before


def test_it_needs_no_numba(monkeypatch):
    alignloss.speechbrain.install()
    expected = train(recipe())
    alignloss.speechbrain.uninstall()
    monkeypatch.setitem(sys.modules, alignloss.speechbrain._module_of_the_kernels(), None)
    with pytest.raises(ImportError):
        train(recipe())
    alignloss.speechbrain.install()
    assert_near(train(recipe()), expected, 1e-4)
    alignloss.speechbrain.uninstall()
    with pytest.raises(ImportError):
        train(recipe())
