"""NeMo's own models and trainer, before and after `alignloss.nemo.install()`."""

import copy
import random
import shutil
from pathlib import Path

import lightning.pytorch as pl
import nemo
import pytest
import torch
from nemo.collections.asr import models
from nemo.collections.asr.losses import rnnt as stock
from nemo.collections.asr.losses.rnnt_pytorch import RNNTLossPytorch, TDTLossPytorch
from nemo.collections.asr.modules import RNNTJoint
from omegaconf import OmegaConf

import alignloss.nemo
from alignloss.torch import fuse_status
from output_layers import assert_near
from running import as_under_run
from torch_cases import counted_calls, loss_and_gradient

LETTERS, DURATIONS, MODULES = list("abcde"), [0, 1, 2], "nemo.collections.asr.modules"
GENERATOR = torch.Generator().manual_seed(0)
BATCH = (
    torch.randn(3, 3200, generator=GENERATOR),
    torch.tensor([3200, 2400, 1600]),
    torch.tensor([[0, 1, 1], [4, 2, 0], [3, 0, 0]]),
    torch.tensor([3, 2, 1]),
)


@pytest.fixture(autouse=True)
def ends_uninstalled(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda x: x)  # NeMo's reference TDT loss calls it.
    yield
    alignloss.nemo.uninstall()


def make(model_class, **parts):
    torch.manual_seed(0)
    block = {"filters": 8, "repeat": 1, "kernel": [3], "stride": [2], "dilation": [1], "dropout": 0}
    common = {
        "labels": LETTERS,
        "preprocessor": {
            "_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor",
            "features": 8,
            "dither": 0,
        },
        "encoder": {
            "_target_": f"{MODULES}.ConvASREncoder",
            "feat_in": 8,
            "activation": "relu",
            "jasper": [block | {"residual": False}],
        },
        "optim": {"name": "sgd", "lr": 0.02},
    }
    return model_class(OmegaConf.create(common | parts))


def transducer(name="default", options=None, dropout=0.0, **joint):
    extra = {"num_extra_outputs": len(DURATIONS)} if "tdt" in name else {}
    decoding = {"model_type": "tdt", "durations": DURATIONS} if extra else {}
    options = (options or {}) | ({"durations": DURATIONS} if extra else {})
    return make(
        models.EncDecRNNTModel,
        model_defaults={"enc_hidden": 8, "pred_hidden": 8},
        decoder={
            "_target_": f"{MODULES}.RNNTDecoder",
            "prednet": {"pred_hidden": 8, "pred_rnn_layers": 1},
        },
        joint={
            "_target_": f"{MODULES}.RNNTJoint",
            "jointnet": {"joint_hidden": 8, "activation": "relu", "dropout": dropout},
            "fused_batch_size": 2,
            **extra | joint,
        },
        decoding={"strategy": "greedy_batch", "greedy": {"max_symbols": 2}, **decoding},
        loss={
            "loss_name": name,
            f"{'warprnnt_numba' if name == 'default' else name}_kwargs": options,
        },
        compute_eval_loss=True,
    )


def train(model):
    """The losses of three steps and of a validation, and how far each parameter has moved."""

    class Watch(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, *_):
            losses.append(outputs["loss"])

    losses, before = [], copy.deepcopy(list(model.parameters()))
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        num_sanity_val_steps=0,
        log_every_n_steps=2,
        callbacks=[Watch()],
        **quiet,
    )
    model.set_trainer(trainer)
    torch.manual_seed(0)
    trainer.fit(model, *(torch.utils.data.DataLoader([BATCH] * n, batch_size=None) for n in (3, 1)))
    moves = torch.cat([(x - y).detach().flatten() for x, y in zip(model.parameters(), before)])
    return torch.stack([*losses, trainer.callback_metrics["val_loss"]]), moves


@pytest.mark.parametrize("fuse_loss_wer", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "joint"),
    [
        ("default", {}, {}),
        ("warprnnt_numba", {"fastemit_lambda": 0.1}, {"masking_prob": 0.3}),
        ("tdt", {"sigma": 0.05}, {"masking_prob": 0.3}),
    ],
    ids=["plain", "fastemit", "tdt"],
)
def test_a_transducer_trains_as_before_and_is_fused(name, options, joint, fuse_loss_wer):
    model, twin = (transducer(name, options, fuse_loss_wer=fuse_loss_wer, **joint) for _ in "12")
    if name == "tdt":  # Its Numba loss refuses the CPU.
        twin.loss._loss = TDTLossPytorch(len(LETTERS), DURATIONS, "none", **options)
    expected = train(twin)
    alignloss.nemo.install()
    with as_under_run("strict") as lines:
        assert_near(train(model), expected, 3e-4)
    loss = f"NeMo's Numba {'TDT' if name == 'tdt' else 'RNN-T'} loss"
    assert lines == [f"took over {loss} on cpu. Its layer, in RNNTJoint, is fused."]
    status = fuse_status(model)
    assert (status.fused, status.computed) == (4 * (1 + fuse_loss_wer), 0)


@pytest.mark.filterwarnings("ignore:alignloss")
@pytest.mark.parametrize(
    ("options", "joint"),
    [({"clamp": 0.05}, {}), ({}, {"_target_": f"{MODULES}.HATJoint"})],
    ids=["clamp", "HAT"],
)
def test_what_cannot_be_fused_gets_our_plain_loss(options, joint):
    expected = train(transducer(options=options, **joint))
    alignloss.nemo.install()
    model = transducer(options=options, **joint)
    with as_under_run() as lines:
        assert_near(train(model), expected, 3e-4)
    (line,) = lines
    assert line.startswith("took over NeMo's Numba RNN-T loss") and "is not fused" in line
    assert fuse_status(model).fused == 0


@pytest.mark.parametrize("name", ["default", "tdt"])
def test_without_numba_it_trains_with_dropout_and_is_restored_from_a_file(
    name, monkeypatch, tmp_path
):
    monkeypatch.setattr(stock, "NUMBA_RNNT_AVAILABLE", False)
    monkeypatch.setattr(stock.RNNT_LOSS_RESOLVER[name], "is_available", False)
    with pytest.raises(ImportError):
        transducer(name)
    alignloss.nemo.install()
    model = transducer(name, {"fastemit_lambda": 0.01}, dropout=0.2)
    losses, _ = train(model)
    assert losses[-1] < losses[0] and (fuse_status(model).fused, fuse_status(model).computed) == (
        4,
        0,
    )
    model.change_vocabulary(list("vwxyz"))
    model.save_to(tmp_path / "model.nemo")
    restored = models.EncDecRNNTModel.restore_from(tmp_path / "model.nemo")
    assert restored.loss._loss.fastemit_lambda == 0.01


def test_omega_is_the_share_of_steps_that_take_the_plain_loss():
    def run(loss, cut=None):
        return loss_and_gradient(lambda x: loss(x[..., :cut], *labels), logits)

    logits = torch.randn(3, 6, 4, 9, requires_grad=True)
    labels = (BATCH[2], torch.tensor([6, 5, 3]), BATCH[3])
    as_tdt = run(TDTLossPytorch(5, DURATIONS, "none", sigma=0.05))
    as_plain = run(RNNTLossPytorch(5, "none"), cut=6)
    alignloss.nemo.install()
    ours = stock.resolve_rnnt_loss("tdt", 5, {"durations": DURATIONS, "sigma": 0.05, "omega": 0.4})
    random.seed(0)
    draws = [random.uniform(0, 1) for _ in range(6)]
    assert min(draws) < 0.4 < max(draws)
    random.seed(0)
    for draw in draws:
        assert_near(run(ours), as_plain if draw < 0.4 else as_tdt, 1e-4)


def test_tdt_with_a_clamp_stays_with_stock():
    alignloss.nemo.install()
    loss = stock.resolve_rnnt_loss("tdt", 5, {"durations": DURATIONS, "clamp": 0.1})
    with pytest.raises(ValueError, match="not yet implemented for non CUDA"):
        loss(torch.zeros(3, 6, 4, 9), BATCH[2], torch.tensor([6, 5, 3]), BATCH[3])


def test_a_ctc_model_trains_as_before():
    decoder = {
        "_target_": f"{MODULES}.ConvASRDecoder",
        "feat_in": 8,
        "num_classes": 5,
        "vocabulary": LETTERS,
    }
    expected = train(make(models.EncDecCTCModel, decoder=decoder))
    alignloss.nemo.install()
    with counted_calls() as calls:
        assert_near(train(make(models.EncDecCTCModel, decoder=decoder)), expected, 3e-4)
    assert len(calls) == 4


def test_a_version_that_scales_its_loss_otherwise_is_left_alone(monkeypatch, tmp_path):
    kernels, root = "collections/asr/parts/numba/rnnt_loss", Path(nemo.__path__[0])
    helper = shutil.copytree(root / kernels, tmp_path / kernels) / "utils/rnnt_helper.py"
    helper.write_text(helper.read_text().replace("1.0 + fastemit_lambda", "1.0"))
    monkeypatch.setattr(nemo, "__path__", [str(tmp_path)])
    before = torch.ctc_loss, stock.RNNTLossNumba.forward
    with pytest.warns(UserWarning, match="NeMo .* is left as it is.*compute_costs_data") as said:
        alignloss.nemo.install()
    assert len(said) == 1 and (torch.ctc_loss, stock.RNNTLossNumba.forward) == before


def test_uninstall_restores_every_name():
    def names():
        joint = RNNTJoint.joint_after_projection
        return torch.ctc_loss, stock.resolve_rnnt_loss, stock.TDTLossNumba.forward, joint

    before = names()
    alignloss.nemo.install()
    alignloss.nemo.install()
    assert not set(names()) & set(before)
    alignloss.nemo.uninstall()
    assert names() == before
