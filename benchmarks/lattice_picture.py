"""Draws where Parakeet's paths run through one recording's lattice, and which nodes we compute."""

from __future__ import annotations

import argparse
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import alignloss.torch
import librivox
from alignloss.torch._fused.transducer.hidden import HiddenLayer

COLOURS = {
    "Only bounded": "0.92",
    "Computed": "tab:blue",
    "Computed, and has a gradient": "tab:orange",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    model, encoded, predicted, labels = librivox.parakeet_sides([("0870",)])
    layer, durations = model.joint.head, model.config.durations
    shape = (encoded.shape[1], predicted.shape[1])

    # Each arc's score has minus its occupancy for a gradient.
    tokens, lasts = (
        model.joint(predicted[:, None], encoded[:, :, None])
        .detach()
        .double()
        .tensor_split([-len(durations)], 3)
    )
    classes = F.pad(labels[0], (0, 1))[:, None, :, None].expand(1, *shape, 1)
    log_probs, lasts = tokens.log_softmax(3), lasts.log_softmax(3)
    by_label = log_probs.gather(3, classes) + lasts
    for i, duration in enumerate(durations):
        by_label[:, max(shape[0] - duration, 0) :, :, i] = -torch.inf
    steps = [(d, 0) for d in durations[1:]] + [(d, 1) for d in durations]
    arcs = torch.cat([log_probs[..., -1:] + lasts[..., 1:], by_label], 3)
    exact, occupancy = alignloss.torch.lattice_loss(arcs, steps, *labels[1:])

    state = torch.zeros(shape)
    with (
        mock.patch.object(HiddenLayer, "rows", autospec=True, side_effect=HiddenLayer.rows) as rows,
        mock.patch.object(HiddenLayer, "backpropagate", autospec=True) as backward,
    ):
        loss = alignloss.torch.linear_rnnt_loss(
            *(encoded.requires_grad_(), predicted, layer.weight, layer.bias, *labels),
            activation="relu",
            durations=durations,
            reduction="none",
        )
    for level, spy in enumerate((rows, backward), 1):
        for call in spy.call_args_list:
            state.view(-1)[call.args[1]] = level
    torch.testing.assert_close(loss, exact.float(), rtol=1e-5, atol=1e-4)

    figure, (top, bottom) = plt.subplots(2, figsize=(9, 7), sharex=True, layout="constrained")
    options = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    powers = occupancy[0].sum(2).log10().clamp(min=-24).T
    figure.colorbar(
        top.imshow(powers, cmap="magma_r", **options), label="occupancy, as a power of 10"
    )
    top.set(title="Where the paths run", ylabel="tokens emitted")
    bottom.imshow(state.T, cmap=ListedColormap(list(COLOURS.values())), vmin=0, vmax=2, **options)
    bottom.set(xlabel="frame", ylabel="tokens emitted")
    bottom.set_title(f"The {(state > 0).float().mean():.0%} of the nodes whose logits are computed")
    bottom.legend(handles=[Patch(color=x, label=k) for k, x in COLOURS.items()], loc="upper left")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
