"""Word times from an RNN-T or TDT model.

A transducer's next step depends on the labels before it, so it cannot have a wildcard label. A
wildcard is spelled with the words that the model itself hears in its place.
"""

from __future__ import annotations

import difflib
import functools
import re
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from ..torch import fuse, rnnt_align
from .audio import Samples
from .model import WILDCARD_CONFIDENCE, Model, Piece, Place, Placement, Time
from .spelling import Spelling

_MOST_LABELS_A_FRAME = 2  # Speech has about a fifth of that.
_FEWEST_DOUBTED_WORDS = 3


class TransducerModel(Model):
    most_seconds = 300  # It hears a recording whole, and attention costs the square of the length.

    def __init__(self, name: str, config: Any, language: str | None) -> None:
        super().__init__(name, config, language, transformers.AutoProcessor.from_pretrained(name))

    def frames_of(self, samples: Samples) -> Tensor:
        encoded: Tensor = self.network.get_audio_features(**self.inputs(samples)).pooler_output[0]
        return encoded

    def hear(self, samples: Samples, labels: set[int]) -> Place:
        frames = round(len(samples) / self.frame_samples)
        most_steps = (self.config.max_symbols_per_step + 1) * (frames + 1)
        # Decoding runs the encoder, whose output is caught on the way.
        outputs: list[Tensor] = []
        with self.network.encoder_projector.register_forward_hook(lambda *x: outputs.append(x[-1])):
            decoded = self.network.generate(**self.inputs(samples), max_new_tokens=most_steps)
        encoded = outputs[0][0, :frames]
        spoken = [label for label in decoded.sequences[0].tolist() if label != self.blank]
        heard = self.tokenizer.decode(spoken, skip_special_tokens=True, group_tokens=False)
        return functools.partial(self._place, encoded, heard.split(), len(samples) / self.rate)

    def _place(
        self, encoded: Tensor, heard: list[str], seconds: float, pieces: list[Piece]
    ) -> Placement:
        stand_ins, differences = _compare(pieces, heard)
        target: list[int] = []
        places = []  # Of each piece's letters in the target.
        for i, piece in enumerate(pieces):
            stand_in = self.speller.spell(stand_ins[i]) if i in stand_ins else None
            spelling = stand_in or piece.spelling or Spelling([], [])
            places.append([len(target) + letter for letter in spelling.letters])
            target += spelling.labels
        if len(target) > _MOST_LABELS_A_FRAME * len(encoded):
            raise ValueError(f"{len(target)} tokens cannot be spoken in {seconds:.1f} s of audio")

        starts, ends, log_probs = self._align(encoded, target, seconds)
        times: list[Time] = []
        for i, (piece, letters) in enumerate(zip(pieces, places)):
            if letters:
                # A word's later tokens follow from its first, and would lift a plain mean.
                own = float(np.exp(log_probs[letters].mean()))
                confidence = WILDCARD_CONFIDENCE if stand_ins.get(i) else own
                times.append(Time(starts[letters[0]], ends[letters[-1]], confidence))
            else:  # Nothing was heard, so it gets the pause.
                start = times[-1].end if times else 0
                end = next((starts[later[0]] for later in places[i:] if later), seconds)
                times.append(Time(start, end if piece.said else start, 0))
        edges = [Time(0, 0, 0), *times, Time(seconds, seconds, 0)]
        doubts = [(edges[i].end, edges[j + 1].start) for i, j in differences]
        return Placement(times, doubts, len(heard) / len(pieces))

    def _align(self, encoded: Tensor, target: list[int], seconds: float) -> list[NDArray[Any]]:
        """Each label's start and end in seconds, and its log-probability."""
        labels = torch.tensor([[self.blank, *target]], device=encoded.device)
        logits = fuse(self.network.joint)(
            encoder_hidden_states=encoded[None, :, None],
            decoder_hidden_states=self.network.decoder(labels)[:, None],
        )
        durations = getattr(self.config, "durations", None)
        found = rnnt_align(
            logits,
            labels[:, 1:],
            [len(encoded)],
            [len(target)],
            blank=self.blank,
            durations=durations,
        )
        if not found.log_prob.isfinite():
            raise ValueError(f"{len(target)} tokens cannot be spoken in {seconds:.1f} s of audio")
        starts, ends, log_probs = (x[0].double().cpu().numpy() for x in found[:3])
        # Labels that start in one frame share it out, so that no two words overlap.
        first, after = (np.searchsorted(starts, starts, side) for side in ("left", "right"))
        starts += (np.arange(len(starts)) - first) / (after - first)
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        clock = np.minimum(np.arange(len(encoded) + 1) * self.frame_samples / self.rate, seconds)
        return [*(np.interp(x, range(len(clock)), clock) for x in (starts, ends)), log_probs]


def _compare(pieces: list[Piece], heard: list[str]) -> tuple[dict[int, str], list[tuple[int, int]]]:
    """What was heard for each wildcard, and the runs of other pieces where other words were."""
    typed = [_letters(piece.said) if piece.spelling else None for piece in pieces]
    matcher = difflib.SequenceMatcher(None, typed, [*map(_letters, heard)], autojunk=False)
    stand_ins, differences = {}, []
    for tag, first, end, heard_first, heard_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        # A number is one too, if the model writes it in another way.
        wild = [i for i in range(first, end) if not typed[i] or re.search(r"\d", pieces[i].said)]
        wrong = end - first - len(wild) if wild else max(end - first, heard_end - heard_first)
        if wrong >= _FEWEST_DOUBTED_WORDS:
            differences.append((first, end))
        if wild:  # A misheard word beside them takes one heard word.
            spare = heard[heard_first + wild[0] - first : max(heard_end - (end - 1 - wild[-1]), 0)]
            edges = np.linspace(0, len(spare), wild[-1] - wild[0] + 2).round().astype(int)
            for i in wild:
                stand_ins[i] = " ".join(spare[edges[i - wild[0]] : edges[i - wild[0] + 1]])
    return stand_ins, differences


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))
