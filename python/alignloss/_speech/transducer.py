"""Where an RNN-T or TDT model puts each word.

A transducer's next step depends on the labels before it, so it cannot have a wildcard label. A
wildcard is spelled with the words that the model itself hears in its place.
"""

from __future__ import annotations

import copy
import difflib
import re
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from ..torch import fuse, rnnt_align
from ..torch._core.devices import is_on_usable_gpu
from .hearing import (
    WILDCARD_CONFIDENCE,
    WILDCARD_FIT,
    Hearing,
    NoRoom,
    Piece,
    Placement,
    Spikes,
    fit_of,
)
from .model import Model
from .recording import Samples
from .search import FIRST_LABEL, WILDCARD, Evidence, wild_columns
from .spelling import Spelling
from .transcript import words_of

_MOST_LABELS_A_FRAME = 2  # Speech has about a fifth of that.
_FEWEST_DOUBTED_WORDS = 3
_WRONG_LETTER = -7.0  # As a log-probability.


class TransducerModel(Model):
    most_seconds = 300  # It hears a recording whole, and attention costs the square of the length.

    def _load_features(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self._name)

    def frames_of(self, samples: Samples) -> Tensor:
        encoded: Tensor = self.network.get_audio_features(**self.inputs(samples)).pooler_output[0]
        return encoded

    def _hear(self, samples: Samples, labels: set[int]) -> Hearing:
        frames = round(len(samples) / self.frame_samples)
        most_steps = (self.config.max_symbols_per_step + 1) * (frames + 1)
        # Decoding runs the encoder, whose output is caught on the way.
        outputs: list[Tensor] = []
        with self.network.encoder_projector.register_forward_hook(lambda *x: outputs.append(x[-1])):
            decoded = self.network.generate(**self.inputs(samples), max_new_tokens=most_steps)
        spoken = [label for label in decoded.sequences[0].tolist() if label != self.blank]
        heard = self.tokenizer.decode(spoken, skip_special_tokens=True, group_tokens=False)
        return TransducerHearing(self, outputs[0][0, :frames], heard, len(samples) / self.rate)


class TransducerHearing(Hearing):
    may_miss_speech = True  # Its own decoding sometimes passes over a whole sentence.

    def __init__(self, model: Model, encoded: Tensor, heard: str, seconds: float) -> None:
        self._speller, self._heard, self.seconds = model.speller, words_of(heard), seconds
        self._durations = getattr(model.config, "durations", None)
        self.frame_seconds = model.frame_samples / model.rate
        self.letters_heard = len(_letters(heard))
        # These two are small. Their copies go to the CPU from a device that our kernels lack.
        self._encoded = (encoded if is_on_usable_gpu(encoded) else encoded.cpu()).float()
        self._decoder, self._joint = (
            copy.deepcopy(x).to(self._encoded) for x in (model.network.decoder, model.network.joint)
        )
        fuse(self._joint)

    def evidence(self, words: list[Piece]) -> Evidence:
        """What was heard, as the scores of a CTC model, with room for more letters between."""
        heard = "".join(map(_letters, self._heard))
        # A number may be written in another way, so it is a wildcard.
        typed = [
            _letters(x.said) if x.spelling and not re.search(r"\d", x.said) else "" for x in words
        ]
        alphabet = {letter: i for i, letter in enumerate(sorted({*heard, *"".join(typed)}), 1)}
        path = np.zeros(3 * len(heard) + len(" ".join(typed)) + 2, np.int64)
        path[2::3][: len(heard)] = [alphabet[letter] for letter in heard]
        scores = np.where(path[:, None] == np.arange(len(alphabet) + 2), 0, _WRONG_LETTER)
        wild = wild_columns(scores[:, 0], scores[:, 0], scores[:, 1:].max(1), len(path))
        labels = [[FIRST_LABEL - 1 + alphabet[x] for x in word] or WILDCARD for word in typed]
        columns = np.column_stack([wild, scores[:, 1:]]).astype(np.float32)
        return Evidence(columns, labels, [*map(len, typed)])

    def place(self, pieces: list[Piece]) -> Placement:
        stand_ins, differences = _compare(pieces, self._heard)
        target: list[int] = []
        places = []  # Of each piece's letters in the target.
        for i, piece in enumerate(pieces):
            stand_in = (
                self._speller.spell(stand_ins[i], piece.is_joined) if i in stand_ins else None
            )
            spelling = stand_in or piece.spelling or Spelling([], [])
            places.append([len(target) + letter for letter in spelling.letters])
            target += spelling.labels

        starts, ends, log_probs = self._align(target)
        spikes: list[Spikes] = []
        for i, (piece, letters) in enumerate(zip(pieces, places)):
            if letters:
                # A word's later tokens follow from its first, and would lift a plain mean.
                own = float(np.exp(log_probs[letters].mean()))
                sure = own, fit_of(np.exp(log_probs[letters]))
                sure = (WILDCARD_CONFIDENCE, WILDCARD_FIT) if stand_ins.get(i) else sure
                extra = 0 if piece.spelling else len(_letters(stand_ins[i]))
                tokens = tuple((self._speller.name(target[x]), starts[x]) for x in letters)
                spikes.append(Spikes(starts[letters[0]], ends[letters[-1]], *sure, extra, tokens))
            else:  # Nothing was heard, so it gets the pause.
                start = spikes[-1].end if spikes else 0
                end = next((starts[later[0]] for later in places[i:] if later), self.seconds)
                spikes.append(Spikes(start, end if piece.said else start, 0, 0))
        edges = [Spikes(0, 0, 0), *spikes, Spikes(self.seconds, self.seconds, 0)]
        return Placement(spikes, [(edges[i].end, edges[j + 1].start) for i, j in differences])

    @torch.no_grad()
    def _align(self, target: list[int]) -> list[NDArray[Any]]:
        """Each label's start and end in seconds, and its log-probability."""
        encoded, blank = self._encoded, self._speller.blank
        no_room = NoRoom(f"{len(target)} tokens cannot be spoken in {self.seconds:.1f} s of audio")
        if len(target) > _MOST_LABELS_A_FRAME * len(encoded):
            raise no_room
        labels = torch.tensor([[blank, *target]], device=encoded.device)
        logits = self._joint(
            encoder_hidden_states=encoded[None, :, None],
            decoder_hidden_states=self._decoder(labels)[:, None],
        )
        lengths = [len(encoded)], [len(target)]
        found = rnnt_align(logits, labels[:, 1:], *lengths, blank=blank, durations=self._durations)
        if not found.log_prob.isfinite():
            raise no_room
        starts, ends, log_probs = (x[0].double().cpu().numpy() for x in found[:3])
        # Labels that start in one frame share it out, so that no two words overlap.
        first, after = (np.searchsorted(starts, starts, side) for side in ("left", "right"))
        starts += (np.arange(len(starts)) - first) / (after - first)
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        clock = np.minimum(np.arange(len(encoded) + 1) * self.frame_seconds, self.seconds)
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
            # Nothing could tell a gap from a wildcard beside it, so that takes its words.
            wild = [i for i in wild if pieces[i].said] or wild
            edges = np.linspace(0, len(spare), wild[-1] - wild[0] + 2).round().astype(int)
            for i in wild:
                stand_ins[i] = " ".join(spare[edges[i - wild[0]] : edges[i - wild[0] + 1]])
    return stand_ins, differences


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))
