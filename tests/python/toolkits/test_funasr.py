"""FunASR's own CTC class and transducer model, before and after `alignloss.funasr.install()`."""

import copy
import pickle

import pytest
import torch
import torchaudio
from funasr.models.ctc.ctc import CTC
from funasr.models.transducer.model import Transducer

import alignloss.funasr
from output_layers import assert_near
from running import as_under_run
from torch_cases import counted_calls

FEATURES = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(0))
TEXT, COUNTS = torch.tensor([[3, 3, 4, 9], [5, 5, 6, -1], [7, -1, -1, -1]]), torch.tensor([4, 3, 1])
FRAMES = torch.tensor([12, 9, 7])


@pytest.fixture(autouse=True)
def ends_uninstalled():
    yield
    alignloss.funasr.uninstall()


def train(model, loss_of):
    """The losses of three steps, and how far each parameter has moved."""
    losses, before = [], copy.deepcopy(list(model.parameters()))
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimiser.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimiser.step()
    moves = [(x - y).detach().flatten() for x, y in zip(model.parameters(), before)]
    return torch.stack(losses).detach(), torch.cat(moves)


@pytest.mark.parametrize("reduce", [True, False])
@pytest.mark.parametrize("frames", [[12, 9, 7], [12, 3, 7]], ids=["possible", "impossible"])
def test_its_ctc_class_trains_as_on_stock(frames, reduce, caplog):
    def loss_of(ctc):
        return ctc(FEATURES, torch.tensor(frames), TEXT, COUNTS).sum()

    torch.manual_seed(0)
    ctc = CTC(odim=11, encoder_output_size=8, reduce=reduce)
    expected, dropped = train(copy.deepcopy(ctc), loss_of), list(caplog.messages)
    assert expected[1].isfinite().all() and len(dropped) == 3 * (3 in frames)
    caplog.clear()
    alignloss.funasr.install()
    with counted_calls() as calls, as_under_run("strict") as lines:
        assert_near(train(ctc, loss_of), expected, 1e-4)
    assert len(calls) >= 3 and caplog.messages == dropped
    assert len(lines) == 1 and "FunASR reads their gradient" in lines[0]


def transducer(**options):
    torch.manual_seed(0)
    sizes = {"output_size": 8, "attention_heads": 2, "linear_units": 8, "num_blocks": 1}
    dropout = dict.fromkeys(("dropout_rate", "positional_dropout_rate"), 0.0)
    return Transducer(
        encoder="TransformerEncoder",
        encoder_conf=sizes | dropout | {"input_layer": "linear"},
        decoder="rnnt_decoder",
        decoder_conf={"embed_size": 8, "hidden_size": 8},
        joint_network="joint_network",
        joint_network_conf={"joint_space_size": 8},
        input_size=8,
        vocab_size=11,
        **options,
    )


def loss_of(model):
    return model(FEATURES, FRAMES, TEXT, COUNTS)[0].sum()


def as_warp_rnnt(log_probs, targets, *lengths, reduction, blank, fastemit_lambda, gather):
    """warp_rnnt needs a GPU. Its FastEmit scales the labels' gradients, and not the loss."""
    scale = torch.full(log_probs.shape[-1:], 1 + fastemit_lambda)
    scale[blank] = 1
    log_probs.register_hook(lambda gradient: gradient * scale)
    return torchaudio.functional.rnnt_loss(
        log_probs, targets, *lengths, blank, reduction=reduction, fused_log_softmax=False
    )


@pytest.mark.parametrize("fastemit_lambda", [0.0, 0.5])
def test_its_transducer_needs_no_warp_rnnt_and_is_fused(fastemit_lambda):
    model, twin = (transducer(fastemit_lambda=fastemit_lambda) for _ in "12")
    with pytest.raises(SystemExit):
        loss_of(twin)
    twin.criterion_transducer = as_warp_rnnt
    expected = train(twin, loss_of)
    alignloss.funasr.install()
    with as_under_run("strict") as lines:
        assert_near(train(model, loss_of), expected, 1e-4)
    assert lines == ["took over FunASR's RNN-T loss on cpu. Its layer, in JointNetwork, is fused."]
    assert b"alignloss" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:alignloss")
def test_a_users_own_criterion_is_kept():
    model = transducer()
    model.criterion_transducer = lambda log_probs, *_, **__: 0 * log_probs.sum() + 5
    alignloss.funasr.install()
    assert loss_of(model) == 5
