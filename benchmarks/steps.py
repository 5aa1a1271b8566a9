"""Whole training steps, from the output layer's inputs to all gradients: time and peak memory."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor

import models
import trained_models
from alignloss.torch._fused.layer import OutputLayer
from alignloss.torch._fused.transducer.hidden import HiddenLayer
from memory import watch_memory
from models import Loss, Model, Size
from results import Results
from timing import best_milliseconds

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
PRODUCT, OURS = "One product", (models.FUSED, models.WEIGHTED)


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


def product(weight: Tensor, nodes: int) -> Callable[[], object]:
    """One product over so many nodes, in pieces whose memory is at hand."""
    hidden = torch.randn(min(nodes, 8192), weight.shape[1]).to(weight)
    logits = hidden @ weight.T

    def multiply() -> object:
        for start in range(0, nodes, len(hidden)):
            rows = min(nodes - start, len(hidden))
            torch.mm(hidden[:rows], weight.T, out=logits[:rows])
        return logits[0, 0].item()  # This waits for a GPU.

    return multiply


def times(model: Model, rounds: int) -> dict[str, float]:
    """The milliseconds of each way to take the step, and of a transducer's product."""
    ways: dict[str, Callable[[], object]] = {
        name: functools.partial(step, model, loss) for name, loss in model.losses.items()
    }
    if model.nodes:
        weight = next(x for x in model.inputs if x.dim() == 2).detach()
        if torch.is_autocast_enabled(weight.device.type):
            weight = weight.to(torch.get_autocast_dtype(weight.device.type))
        ways[PRODUCT] = product(weight, model.nodes)
    return best_milliseconds(ways, 0.3 * rounds, rounds)


def compare(results: Results, title: dict[str, str], model: Model, rounds: int) -> None:
    ms = times(model, rounds)
    is_rounded = torch.is_autocast_enabled(model.inputs[0].device.type)
    exact = step(model, model.losses[model.exact]) if model.exact else None
    for name, loss in model.losses.items():
        growth = watch_memory(model.inputs[0].device)
        gradients = step(model, loss)
        grown, error = growth(), None
        if exact and not is_rounded and name not in (model.exact, models.PRUNED, models.WEIGHTED):
            error = max(float((x - y).norm() / y.norm()) for x, y in zip(gradients, exact))
            assert error < 2e-5 or not name.startswith("`linear_"), f"{name} is off by {error}"
        skipped = shares_skipped(model, loss) if name in OURS else (None, None)
        results.add(
            ms=ms[name],
            times_faster=next(iter(ms.values())) / ms[name],
            products=ms[name] / ms[PRODUCT] if model.nodes else None,
            mib=grown / 2**20,
            of_logits=grown / model.logit_bytes,
            gradient_error=error,
            skipped_forward=skipped[0],
            skipped_backward=skipped[1],
            step=name,
            **title,
        )


def cases(name: str, device: torch.device, scale: int) -> Iterator[tuple[str, str, Model]]:
    """Each with the state of its training and its size."""
    if name in TRAINED:
        yield "trained", *TRAINED[name](device)
        return
    size = (TRANSDUCERS | CTC).get(name, LONG)
    size = dataclasses.replace(size, samples=size.samples * scale)
    if name in CTC:
        yield "untrained", f"N={size.samples}, C={size.classes:,}", models.ctc(size, device)
    elif name in TRANSDUCERS:
        yield "untrained", str(size), models.transducer(size, False, device)
        yield "sharp", str(size), models.transducer(size, True, device)
    else:  # For its memory. The other ways would take a minute.
        model = models.transducer(size, False, device)
        ours = {name: model.losses[name] for name in OURS}
        yield "untrained", str(size), dataclasses.replace(model, losses=ours)


def main() -> None:
    names = [*GROUPS, *TRANSDUCERS, "long", *CTC, *TRAINED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=[*GROUPS, "parakeet"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch sizes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # A sharp model's tiny gradients would slow the peers' products.
    torch.set_num_threads(options.threads)
    results = Results(f"{options.autocast}-steps" if options.autocast else "steps")
    dtype = getattr(torch, options.autocast or "bfloat16")
    for name in (name for group in options.cases for name in GROUPS.get(group, [group])):
        for state, size, model in cases(name, options.device, options.scale):
            with torch.autocast(options.device.type, dtype, bool(options.autocast), False):
                compare(
                    results, {"case": name, "model": state, "size": size}, model, options.rounds
                )


if __name__ == "__main__":
    main()
