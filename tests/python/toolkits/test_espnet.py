"""ESPnet's own models and command. warp-transducer is not on PyPI, so torchaudio stands in."""

import functools
import inspect
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchaudio
import yaml
from espnet2.asr.ctc import CTC
from espnet2.tasks.asr import ASRTask
from espnet2.tasks.asr_transducer import ASRTransducerTask

import alignloss.espnet
import alignloss.torch
import running
from alignloss._patches import Patches
from alignloss.torch import fuse_status
from output_layers import assert_near

TOKENS = ["<blank>", "<unk>", *"abcdefghijkl", "<sos/eos>"]
COMMON = {"input_size": 8, "token_list": TOKENS, "normalize": None, "token_type": "char"}
CONFIGS = {
    ASRTask: COMMON
    | {
        "encoder": "rnn",
        "encoder_conf": {"num_layers": 1, "hidden_size": 8, "output_size": 8},
        "decoder": "transducer",
        "decoder_conf": {"hidden_size": 8},
        "joint_net_conf": {"joint_space_size": 8},
        "model_conf": {"ctc_weight": 0.3, "report_cer": False, "report_wer": False},
    },
    ASRTransducerTask: COMMON
    | {
        "encoder_conf": {
            "body_conf": [{"block_type": "conv1d", "output_size": 8, "kernel_size": 1}],
            "input_conf": {"conv_size": 8},
        },
        "decoder_conf": {"embed_size": 8, "hidden_size": 8},
        "joint_network_conf": {"joint_space_size": 8, "joint_activation_type": "swish"},
    },
}
GENERATOR = torch.Generator().manual_seed(0)
BATCH = {
    "speech": torch.randn(3, 60, 8, generator=GENERATOR),
    "speech_lengths": torch.tensor([60, 52, 40]),
    "text": torch.tensor([[2, 3, 3], [9, 4, -1], [13, -1, -1]]),
    "text_lengths": torch.tensor([3, 2, 1]),
}


@pytest.fixture(autouse=True)
def ends_uninstalled():
    yield
    alignloss.espnet.uninstall()


class WarpTransducer(torch.nn.Module):
    def __init__(self, blank=0, reduction="mean", fastemit_lambda=0.0):
        super().__init__()
        self.blank, self.reduction, self.fastemit_lambda = blank, reduction, fastemit_lambda

    def forward(self, *arguments):
        return torchaudio.functional.rnnt_loss(*arguments, self.blank, -1, self.reduction)[None]


@pytest.fixture
def warp_transducer():
    patches = Patches()
    patches.provide_module("warprnnt_pytorch", RNNTLoss=WarpTransducer)
    yield patches
    alignloss.espnet.uninstall()
    patches.undo()


def build(task, **model_conf):
    arguments = task.get_parser().parse_args([])
    vars(arguments).update(CONFIGS[task])
    arguments.model_conf = arguments.model_conf | model_conf
    torch.manual_seed(0)
    return task.build_model(arguments)


def step(model):
    torch.manual_seed(0)
    loss = model(**{name: x.clone() for name, x in BATCH.items()})[0]
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss.detach(), torch.cat([x.flatten() for x in gradients if x is not None])


@pytest.mark.parametrize("has_stock", [False, True])
@pytest.mark.parametrize(("task", "losses"), [(ASRTask, 2), (ASRTransducerTask, 1)])
def test_both_tasks_give_the_same_step_and_are_fused(warp_transducer, task, losses, has_stock):
    expected = step(build(task))
    if not has_stock:
        warp_transducer.undo()
    alignloss.espnet.install()
    assert_near(step(model := build(task)), expected, 1e-4)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (losses, 0)


def test_fastemit_changes_only_the_gradient():
    alignloss.espnet.install()
    plain, hurried = (step(build(ASRTransducerTask, fastemit_lambda=x)) for x in (0.0, 0.1))
    assert plain[0] == hurried[0] and not torch.allclose(plain[1], hurried[1], atol=1e-3)


def test_the_pruned_loss_needs_no_k2():
    """With a range that prunes nothing and no weight on the simple loss, it is the full loss."""
    alignloss.espnet.install()
    settings = {"prune_range": 4, "simple_loss_scaling": 0.0}
    pruned = build(ASRTransducerTask, use_k2_pruned_loss=True, k2_pruned_loss_args=settings)
    pruned.warmup_steps = 0
    loss = step(pruned)[0]
    assert "k2" not in sys.modules
    pruned.use_k2_pruned_loss = False
    torch.testing.assert_close(loss, step(pruned)[0])


def test_threads_share_the_pruned_loss_and_nobody_else_sees_its_k2(monkeypatch):
    """As under DataParallel. The first thread to enter the loss is also the first to leave it."""
    alignloss.espnet.install()
    models = [build(ASRTransducerTask, use_k2_pruned_loss=True) for _ in range(3)]
    expected = step(models.pop())
    inside, may_leave = ([threading.Event() for _ in models] for _ in range(2))

    def pause(arrived, released, *_):
        arrived.set()
        released.wait(60)

    for model, *events in zip(models, inside, may_leave):
        model.am_proj.register_forward_hook(functools.partial(pause, *events))
    monkeypatch.setitem(sys.modules, "k2", real := types.ModuleType("k2"))
    with ThreadPoolExecutor() as pool:
        steps, seen = [], []
        for model, arrived in zip(models, inside):
            steps.append(pool.submit(step, model))
            arrived.wait(60)
            seen.append(sys.modules["k2"])
        for result, released in zip(steps, may_leave):
            released.set()
            assert_near(result.result(), expected)
    assert [*seen, sys.modules["k2"]] == [real] * 3


@pytest.mark.parametrize("front_end", [alignloss.espnet, alignloss.torch], ids=["espnet", "torch"])
@pytest.mark.parametrize("frames", [[4, 3, 3], [3, 3, 3]], ids=["possible", "impossible"])
def test_the_ctc_type_that_drops_samples_by_their_nan_gradient(front_end, frames):
    head = CTC(15, 8, ctc_type="builtin2")
    hidden = torch.randn(3, 4, 8, requires_grad=True)

    def results():
        loss = head(hidden, torch.tensor(frames), BATCH["text"], BATCH["text_lengths"])
        return loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])

    expected = results()
    front_end.install()
    try:
        assert_near(results(), expected)
        loss = head.ctc_loss(hidden.log_softmax(2), torch.ones(4, 1), [3] * 4, [1] * 4)
        assert "CtcLossBackward0" not in loss.grad_fn.name()  # That is stock's.
    finally:
        front_end.uninstall()
    assert expected[0] < torch.inf and expected[1][0].any() == (frames[0] == 4)


@pytest.mark.parametrize("change", ["no joiner", "another pruned loss"])
def test_a_version_that_we_do_not_know_is_left_alone(change, monkeypatch, tmp_path):
    if change == "no joiner":
        monkeypatch.setitem(sys.modules, "espnet2.asr_transducer.joint_network", None)
    else:
        module = sys.modules["espnet2.asr_transducer.espnet_transducer_model"]
        source = inspect.getsource(module).replace("k2.rnnt_loss_smoothed", "k2.newer_loss")
        (tmp_path / "model.py").write_text(source)
        monkeypatch.setattr(module, "__file__", str(tmp_path / "model.py"))
    before = (CTC.forward, torch.ctc_loss)
    with pytest.warns(UserWarning, match=r"ESPnet.* is left as it is") as caught:
        alignloss.espnet.install()
    assert len(caught) == 1 and (CTC.forward, torch.ctc_loss) == before
    assert "warprnnt_pytorch" not in sys.modules


def test_pytorchs_losses_stay_ours_for_as_long_as_anyone_has_asked():
    original = torch.ctc_loss
    alignloss.torch.install()
    alignloss.espnet.install()
    alignloss.espnet.uninstall()
    assert torch.ctc_loss is not original
    alignloss.torch.uninstall()
    assert torch.ctc_loss is original


def test_the_command_trains_unmodified_under_run(tmp_path):
    for n, word in enumerate(["abc", "lk", "d", "bed"]):
        np.save(
            tmp_path / f"{n}.npy", np.random.default_rng(n).standard_normal((60, 8), np.float32)
        )
        for name, value in (("speech", f"{n}.npy"), ("text", word), ("shape", "60,8")):
            with open(tmp_path / name, "a") as file:
                print(n, value, file=file)
    (tmp_path / "tokens").write_text("\n".join(TOKENS))
    settings = CONFIGS[ASRTransducerTask] | {
        "token_list": "tokens",
        "max_epoch": 3,
        "batch_size": 2,
    }
    settings |= dict.fromkeys(("use_tensorboard", "use_matplotlib"), False)
    settings |= {
        "batch_type": "sorted",
        "optim": "adam",
        "optim_conf": {"lr": 0.03},
        "num_att_plot": 0,
        "num_workers": 0,
    }
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(settings))
    command = ["-m", "espnet2.bin.asr_transducer_train", "--config=train.yaml", "--output_dir=out"]
    for part in ("train", "valid"):
        command += [
            f"--{part}_data_path_and_name_and_type={x}"
            for x in ("speech,speech,npy", "text,text,text")
        ]
        command += [f"--{part}_shape_file=shape"]
    result = running.run(tmp_path, "--strict", *command)
    assert result.returncode == 0, result.stderr
    assert running.lines_of(result) == [
        "took over warp-transducer's RNN-T loss on cpu. Its layer, in JointNetwork, is fused."
    ]
    losses = [float(x) for x in re.findall(r"\[valid\] .*?loss=([\d.]+)", result.stderr)]
    assert len(losses) == 3 and losses[2] < losses[1] < losses[0]
