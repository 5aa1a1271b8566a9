"""What the two kinds of transformers' speech models share: loading, and the choice of a device."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from .ctc import CtcHearing
from .hearing import Hearing
from .language import choose_adapter
from .recording import Samples
from .search import Scores
from .spelling import Speller

# Attention costs the square of the length, so a CTC model hears a window at a time.
_WINDOW_SECONDS, _MARGIN_SECONDS = 20, 2


class Model(abc.ABC):
    """The weights are loaded only when a recording has passed every check."""

    most_seconds = math.inf

    def __init__(
        self, source: Any, config: Any, processor: Any, language: str | None, device: Any
    ) -> None:
        """`source` is a name, or a network that the user has loaded."""
        self._source, self.config = source, config
        self._device = None if device is None else _usable_device(device)
        self._features = self._load_features() if processor is None else processor
        self.rate: int = getattr(self._features, "feature_extractor", self._features).sampling_rate
        self.tokenizer: Any = getattr(processor, "tokenizer", None)
        if self.tokenizer is None:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._name)
        blank = getattr(config, "blank_token_id", None)
        self.blank: int = config.pad_token_id if blank is None else blank
        classes, self._adapter = config.vocab_size, None
        # A model such as MMS has a vocabulary and an adapter for each language.
        has_adapters = (
            getattr(self.tokenizer, "target_lang", None) and len(self.tokenizer.vocab) > 1
        )
        if has_adapters and isinstance(source, str):
            self._adapter = choose_adapter(language, self.tokenizer.vocab)
            self.tokenizer.set_target_lang(self._adapter)
        if has_adapters:
            vocabulary = self.tokenizer.vocab[self.tokenizer.target_lang]
            classes, self.blank = len(vocabulary), vocabulary[self.tokenizer.pad_token]
        self.speller = Speller(self.tokenizer, classes, self.blank, language)

    def hear(self, samples: Samples, labels: set[int]) -> Hearing:
        """Runs the model, for targets that are made of these labels."""
        try:
            with self.running():
                return self._hear(samples, labels)
        except torch.cuda.OutOfMemoryError:
            if self._device is not None or not isinstance(self._source, str):
                raise
        # The GPU was our own choice. Only out here have the failed run's tensors been freed.
        self._device = torch.device("cpu")
        vars(self).pop("network", None)
        return self.hear(samples, labels)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A model that the user is training is left as it was."""
        modes = {module: module.training for module in self.network.modules()}
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    @abc.abstractmethod
    def _hear(self, samples: Samples, labels: set[int]) -> Hearing: ...

    @abc.abstractmethod
    def _load_features(self) -> Any: ...

    @abc.abstractmethod
    def frames_of(self, samples: Samples) -> Tensor:
        """A row for each frame."""

    @property
    def _name(self) -> str:
        if not (
            name := self._source if isinstance(self._source, str) else self.config.name_or_path
        ):
            raise ValueError("give a loaded model together with its processor")
        return str(name)

    @functools.cached_property
    def network(self) -> Any:
        if not isinstance(self._source, str):
            return self._source if self._device is None else self._source.to(self._device)
        network = getattr(transformers, self.config.architectures[0]).from_pretrained(self._source)
        if self._adapter:
            network.load_adapter(self._adapter)
        return network.to(self._device or _default_device(), torch.float32).eval()

    @functools.cached_property
    def frame_samples(self) -> int:
        """It is measured, as each family of models states it in another way."""
        noise = np.random.default_rng(0).normal(0, 0.1, 30_720).astype(np.float32)
        return round(20_480 / (len(self.frames_of(noise)) - len(self.frames_of(noise[:10_240]))))

    def inputs(self, samples: Samples) -> Any:
        batch = self._features([samples], sampling_rate=self.rate, return_tensors="pt")
        return batch.to(device=self.network.device, dtype=self.network.dtype)


class CtcModel(Model):
    def _load_features(self) -> Any:
        return transformers.AutoFeatureExtractor.from_pretrained(self._name)

    def frames_of(self, samples: Samples) -> Tensor:
        logits: Tensor = self.network(**self.inputs(samples)).logits[0]
        return logits

    def _hear(self, samples: Samples, labels: set[int]) -> Hearing:
        step, seconds = self.frame_samples / self.rate, len(samples) / self.rate
        return CtcHearing(self.log_probs(samples), self.speller, labels, step, seconds)

    def log_probs(self, samples: Samples) -> Iterator[Scores]:
        step = self.frame_samples
        window, margin = (round(x * self.rate / step) for x in (_WINDOW_SECONDS, _MARGIN_SECONDS))
        frames = len(samples) // step
        for start in tqdm(
            range(0, frames, window), "Listening", leave=False, unit="window", delay=3
        ):
            first = max(start - margin, 0)
            logits = self.frames_of(samples[first * step : (start + window + margin) * step])
            kept = logits[start - first :][: min(window, frames - start)]
            yield kept.float().log_softmax(1).cpu().numpy()


def _default_device() -> torch.device:
    """PyTorch also sees a GPU that it has no code for, or that another program has taken."""
    try:
        return _usable_device(_first_gpu() or "cpu")
    except ValueError:
        return torch.device("cpu")


def _first_gpu() -> str | None:
    return "cuda" if torch.cuda.is_available() else None


def _usable_device(name: Any) -> torch.device:
    try:
        probe = torch.ones(1, 1, 2, device=torch.device(name))
        torch.conv1d(probe, probe).matmul(probe).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"the device {str(name)!r} cannot be used: {cause}") from None
    return torch.device(name)
