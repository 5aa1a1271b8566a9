"""The time and memory of each toolkit's own joiner and loss, after its `install()`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import alignloss.torch
import steps
from memory import watch_memory
from results import Results
from timing import best_milliseconds

N, T, U, H, C = 4, 220, 60, 512, 1500
# A module whose parameters are trained, and its loss of the two sides and the labels.
Toolkit = tuple[torch.nn.Module, Callable[..., Tensor]]


def load(name: str) -> Any:
    return importlib.import_module(name)


def nemo() -> Toolkit:
    sizes = {"encoder_hidden": H, "pred_hidden": H, "joint_hidden": H}
    settings = sizes | {"activation": "relu", "dropout": 0.2}
    joint = load("nemo.collections.asr.modules").RNNTJoint(settings, C - 1)
    loss = load("nemo.collections.asr.losses.rnnt").RNNTLoss(C - 1)
    return joint, lambda e, p, y, t, u: loss(
        log_probs=joint(encoder_outputs=e.mT, decoder_outputs=p.mT),
        targets=y,
        input_lengths=t,
        target_lengths=u,
    )


def espnet() -> Toolkit:
    joint = load("espnet2.asr_transducer.joint_network").JointNetwork(C, H, H, H)
    loss = load("warprnnt_pytorch").RNNTLoss()
    return joint, lambda e, p, *labels: loss(joint(e[:, :, None], p[:, None]).float(), *labels)


def speechbrain() -> Toolkit:
    joint = load("speechbrain.nnet.transducer.transducer_joint").Transducer_joint()
    linear = load("speechbrain.nnet.linear").Linear(C, input_size=H, bias=False)
    loss = load("speechbrain.nnet.losses").transducer_loss
    return torch.nn.ModuleList([joint, linear]), lambda e, p, y, t, u: loss(
        linear(joint(e[:, :, None], p[:, None])), y, t / T, u / U, 0
    )


def transformers() -> Toolkit:
    config = load("transformers").ParakeetTDTConfig(
        vocab_size=C - 5, decoder_hidden_size=H, blank_token_id=0
    )
    joint = load("transformers.models.parakeet.modeling_parakeet").ParakeetTDTJointNetwork(config)
    loss = load("transformers.loss.loss_utils").LOSS_MAPPING["ParakeetForTDT"]

    def loss_of(encoded: Tensor, predicted: Tensor, *labels: Tensor) -> Any:
        logits = joint(predicted[:, None], encoded[:, :, None]).squeeze(2)
        return loss(logits[..., :-5], logits[..., -5:], *labels, 0, config.durations)

    return joint, loss_of


def measure(module: torch.nn.Module, loss_of: Callable[..., Tensor]) -> dict[str, float]:
    torch.manual_seed(0)
    sides = [torch.randn(N, length, H, requires_grad=True) for length in (T, U + 1)]
    labels = (torch.randint(1, C - 5, (N, U)), torch.full((N,), T), torch.full((N,), U))

    def step() -> None:
        loss_of(*sides, *labels).backward()

    product = steps.product(torch.randn(C, H), N * T * (U + 1))
    ms, product_ms = best_milliseconds({"step": step, "product": product}, 0).values()
    growth = watch_memory(torch.device("cpu"))
    step()
    assert not alignloss.torch.fuse_status(module).computed
    return {
        "ms": ms,
        "products": ms / product_ms,
        "mib": growth() / 2**20,
        "of_logits": growth() / (4 * N * T * (U + 1) * C),
    }


def main() -> None:
    torch.set_num_threads(2)
    results = Results("toolkit-joiners")
    makers = {
        "NeMo": nemo,
        "ESPnet": espnet,
        "SpeechBrain": speechbrain,
        "transformers": transformers,
    }
    for name, make in makers.items():
        load(f"alignloss.{make.__name__}").install()
        results.add(toolkit=name, **measure(*make()))


if __name__ == "__main__":
    main()
