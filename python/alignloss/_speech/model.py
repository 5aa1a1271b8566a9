"""What the two kinds of speech model share: loading, and the form of their answers."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from .audio import Samples
from .language import choose_adapter
from .spelling import Speller, Spelling

WILDCARD_CONFIDENCE = 0.5


class Piece(NamedTuple):
    """A word of the target, or a gap. Either is a wildcard if it has no spelling."""

    said: str  # Empty for a gap.
    spelling: Spelling | None


class Time(NamedTuple):
    start: float  # In seconds.
    end: float
    confidence: float


class Placement(NamedTuple):
    times: list[Time]  # One for each piece.
    doubts: list[tuple[float, float]]  # The stretches where the model hears other words.
    heard_share: float  # How much the model hears at all, beside the length of the target.
    draw: Callable[[Path], None] | None = None


Place = Callable[[list[Piece]], Placement]


class Model(abc.ABC):
    """The weights are loaded only when a recording has passed every check."""

    most_seconds = math.inf

    def __init__(self, name: str, config: Any, language: str | None, features: Any) -> None:
        self._name, self.config, self._features = name, config, features
        self.rate: int = getattr(features, "feature_extractor", features).sampling_rate
        blank = getattr(config, "blank_token_id", None)
        self.blank: int = config.pad_token_id if blank is None else blank
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        classes, self._adapter = config.vocab_size, None
        # A model such as MMS has a vocabulary and an adapter for each language.
        if getattr(self.tokenizer, "target_lang", None) and len(self.tokenizer.vocab) > 1:
            self._adapter = choose_adapter(language, self.tokenizer.vocab)
            self.tokenizer.set_target_lang(self._adapter)
            vocabulary = self.tokenizer.vocab[self._adapter]
            classes, self.blank = len(vocabulary), vocabulary[self.tokenizer.pad_token]
        self.speller = Speller(self.tokenizer, classes, self.blank, language)

    @abc.abstractmethod
    def hear(self, samples: Samples, labels: set[int]) -> Place:
        """Runs the model, for targets that are made of these labels."""

    @abc.abstractmethod
    def frames_of(self, samples: Samples) -> Tensor:
        """A row for each frame."""

    @functools.cached_property
    def network(self) -> Any:
        architecture = getattr(transformers, self.config.architectures[0])
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = architecture.from_pretrained(self._name)
        if self._adapter:
            network.load_adapter(self._adapter)
        return network.to(device, torch.float32).eval()

    @functools.cached_property
    def frame_samples(self) -> int:
        """It is measured, as each family of models states it in another way."""
        noise = np.random.default_rng(0).normal(0, 0.1, 30_720).astype(np.float32)
        return round(20_480 / (len(self.frames_of(noise)) - len(self.frames_of(noise[:10_240]))))

    def inputs(self, samples: Samples) -> Any:
        batch = self._features([samples], sampling_rate=self.rate, return_tensors="pt")
        return batch.to(self.network.device)
