"""Whole training steps, from the output layer's inputs to all gradients: time and peak memory."""

from __future__ import annotations

import argparse
import dataclasses
import math
import time
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

import models
import trained_models
from alignloss.torch._fused.hidden import HiddenLayer
from alignloss.torch._fused.output_layer import OutputLayer
from memory import watch_memory
from models import Loss, Model, Size

TRANSDUCERS = {
    "small": Size(6, 210, 45, 384, 640),
    "icefall": Size(4, 200, 50, 512, 500),
    "nemo": Size(4, 160, 40, 640, 1025, "relu", dropout=0.2),
    "medium": Size(5, 190, 47, 512, 900, dropout=0.1),
}
LONG = Size(7, 430, 110, 128, 1100, dropout=0.2, shortest=1)
CTC = {
    "ctc-1k": Size(24, 300, 40, 256, 1024),
    "ctc-12k": Size(24, 300, 40, 256, 12_000),
    "ctc-150k": Size(4, 300, 40, 256, 150_000),
}
TRAINED = {"digits": trained_models.digits, "parakeet": trained_models.parakeet}
GROUPS = {"transducers": [*TRANSDUCERS, "long"], "ctc": list(CTC)}
PRODUCT = "One product"
COLUMNS = (
    *("Case", "Step", "ms", "Times faster", "Products", "Peak MiB", "Of the logits"),
    "Gradient error",
    "Nodes skipped, forward and backward",
)


def step(model: Model, loss: Loss) -> tuple[Tensor, ...]:
    gradients = torch.autograd.grad(loss(), model.inputs)
    if gradients[0].is_cuda:
        torch.cuda.synchronize()
    return gradients


def shares_skipped(model: Model, loss: Loss) -> tuple[float, float]:
    """Of the unpadded nodes, those that each pass leaves out."""
    rows, multiply = [], OutputLayer.logits

    def count(layer: OutputLayer, hidden: Tensor, *out: Tensor | None) -> Tensor:
        rows.append(len(hidden))
        return multiply(layer, hidden, *out)

    with mock.patch.object(OutputLayer, "logits", count), torch.no_grad():
        loss()
    with mock.patch.object(HiddenLayer, "backpropagate", autospec=True) as backward:
        step(model, loss)
    used = sum(len(call.args[1]) for call in backward.call_args_list)
    return 1 - sum(rows) / model.nodes, 1 - used / model.nodes


def product_seconds(model: Model) -> float:
    """The time of one product over all unpadded nodes, in pieces whose memory is at hand."""
    weight = next(x for x in model.inputs if x.dim() == 2).detach()
    hidden = torch.randn(min(model.nodes, 8192), weight.shape[1]).to(weight)
    logits = hidden @ weight.T
    logits[0, 0].item()  # This waits for a GPU.
    start = time.perf_counter()
    for rows in (min(model.nodes - x, len(hidden)) for x in range(0, model.nodes, len(hidden))):
        torch.mm(hidden[:rows], weight.T, out=logits[:rows])
    logits[0, 0].item()
    return time.perf_counter() - start


def best_seconds(model: Model, rounds: int) -> dict[str, float]:
    """The ways take turns, so that a slow spell of the machine falls on all of them."""
    best = dict.fromkeys(model.losses, math.inf) | {PRODUCT: math.inf}
    for _ in range(rounds):
        best[PRODUCT] = min(best[PRODUCT], product_seconds(model)) if model.nodes else 0
        for name, loss in model.losses.items():
            deadline = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < deadline:
                step(model, loss)
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(title: str, model: Model, rounds: int) -> None:
    seconds = best_seconds(model, rounds)
    baseline = next(iter(seconds.values()))
    exact = step(model, model.losses[model.exact]) if model.exact else None
    for name, loss in model.losses.items():
        growth = watch_memory(model.inputs[0].device)
        gradients = step(model, loss)
        grown, error, skipped = growth(), "", ""
        if exact and name not in (model.exact, models.PRUNED):
            worst = max(float((x - y).norm() / y.norm()) for x, y in zip(gradients, exact))
            assert worst < 2e-5 or not name.startswith("`linear_"), f"{name} is off by {worst}"
            error = f"{worst:.0e}"
        if name == models.FUSED:
            skipped = "{:.0%}, {:.0%}".format(*shares_skipped(model, loss))
        speed = f"{1e3 * seconds[name]:.1f}", f"{baseline / seconds[name]:.1f}"
        memory = f"{grown / 2**20:.0f}", f"{grown / model.logit_bytes:.2f}"
        products = f"{seconds[name] / seconds[PRODUCT]:.3g}" if model.nodes else ""
        print_row(title, name, *speed, products, *memory, error, skipped)
        title = ""


def cases(name: str, device: torch.device, scale: int) -> Iterator[tuple[str, Model]]:
    if name in TRAINED:
        yield TRAINED[name](device)
        return
    size = (TRANSDUCERS | CTC).get(name, LONG)
    size = dataclasses.replace(size, samples=size.samples * scale)
    if name in CTC:
        yield f"{name}: {size}", models.ctc(size, device)
    elif name in TRANSDUCERS:
        yield f"{name}, untrained: {size}", models.transducer(size, False, device)
        yield f"{name}, sharp", models.transducer(size, True, device)
    else:  # For its memory. The other ways would take a minute.
        model = models.transducer(size, False, device)
        ours = {models.FUSED: model.losses[models.FUSED]}
        yield f"{name}, untrained: {size}", dataclasses.replace(model, losses=ours)


def main() -> None:
    names = [*GROUPS, *TRANSDUCERS, "long", *CTC, *TRAINED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=[*GROUPS, "digits"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch sizes")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # A sharp model's tiny gradients would slow the peers' products.
    torch.set_num_threads(options.threads)
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name in (name for group in options.cases for name in GROUPS.get(group, [group])):
        for title, model in cases(name, options.device, options.scale):
            compare(title, model, options.rounds)


if __name__ == "__main__":
    main()
