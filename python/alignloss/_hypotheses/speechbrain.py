"""The scorer behind SpeechBrain's `CTCScorer`."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor

from .. import _known_code
from .._patches import Patches
from ..torch._patch.announce import announce
from .steps import Beam, Step, Steps

_KNOWN_SCORERS = ("13e39c41",)  # SpeechBrain 1.0 and 1.1.


def serve_prefix_scores(patches: Patches, version: str | None) -> None:
    """A scorer that we do not know is left alone, and that costs the losses nothing."""
    own = Patches()
    patches.on_undo(own.undo)
    with own.serving("The CTC prefix scorer of SpeechBrain", version):
        from speechbrain.decoders import scorer

        stock = scorer.CTCPrefixScore
        _known_code.expect(inspect.getfile(stock), ["CTCPrefixScore"], _KNOWN_SCORERS)
        own.set(scorer, "CTCPrefixScore", CTCPrefixScore)


class CTCPrefixScore:
    """Has the methods of SpeechBrain's class. The search only hands its states back to it."""

    minus_inf = -1e20

    def __init__(
        self,
        x: Tensor,
        enc_lens: Tensor,
        blank_index: int,
        eos_index: int,
        ctc_window_size: int = 0,
    ) -> None:
        self.blank_index, self.eos_index = blank_index, eos_index
        self.batch_size, self.max_enc_len, self.vocab_size = x.shape
        self.device, self.ctc_window_size, self.prefix_length = x.device, ctc_window_size, -1
        # SpeechBrain pads with class 0, whichever is the blank.
        self._steps = Steps(x, enc_lens, blank_index, eos_index, self.minus_inf, padding_label=0)
        announce("SpeechBrain's CTC prefix scorer", x)

    def forward_step(
        self,
        inp_tokens: Tensor,
        states: Beam | None,
        candidates: Tensor | None = None,
        attn: Tensor | None = None,
    ) -> tuple[Tensor, Step]:
        self.prefix_length += 1
        beam = self._steps.start(len(inp_tokens)) if states is None else Beam(*states)
        first, end = max(self.prefix_length, 1), self.max_enc_len
        if self.ctc_window_size and attn is not None:
            peaks = torch.max(attn, dim=1).indices
            first = max(first, int(peaks.min().item() - self.ctc_window_size))
            end = min(end, int(peaks.max().item() + self.ctc_window_size))
        changes, step = self._steps.score(
            beam, inp_tokens, candidates, slice(first, end), self.prefix_length == 0
        )
        return changes.to(self.device), step

    def permute_mem(self, memory: Step, index: Tensor) -> Beam:
        return self._steps.select(memory, *self._steps.parents_and_labels(memory, index))
