"""The two ways in from Python. Each imports only the packages that its input needs."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _frameworks
from . import DEFAULT_MODEL
from .ctc import CtcHearing
from .hearing import Hearing
from .recording import Recording, as_array, from_samples
from .result import Result
from .search import Scores
from .spelling import Speller
from .timing import time_words
from .transcript import transcript_of
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from .model import Model

Text = str | os.PathLike[str]

_BLOCK_FRAMES = 1000


class Aligner:
    """Finds when each word of a transcript is spoken. It keeps its model loaded between calls.

    Args:
        model: The name or folder of a CTC, RNN-T or TDT model of transformers. Or a loaded one
            with its processor, as the pair `(model, processor)`.
        language: The recordings' language, such as "de". It is for spelling numbers, choosing a
            sound track, and a model with weights for each language. With the default model it is
            "en".
        device: Where the model runs. By default a GPU that can finish the work, or else the CPU.
            A loaded model stays where it is.
        processor: A loaded model's processor, if it is not given in the pair.

    Examples:
        ```python
        result = Aligner().align("talk.mp3", "He was not an ill-disposed young man.")
        result.write("talk.srt", cues="lines")
        ```
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        language: str | None = None,
        device: Any = None,
        *,
        processor: Any = None,
    ) -> None:
        if isinstance(model, tuple | list):
            model, processor = model
        model = os.fspath(model) if isinstance(model, os.PathLike) else model
        self._language = language or ("en" if model == DEFAULT_MODEL else None)
        with (
            _frameworks.required("torch", "speech"),
            _frameworks.required("transformers", "speech"),
        ):
            self._model = _load(model, processor, self._language, device)

    def align(
        self,
        audio: Any,
        text: Text,
        rate: int | None = None,
        *,
        encoding: str | None = None,
        track: int | None = None,
        end_wildcards: bool = True,
        picture: Text | None = None,
    ) -> Result:
        """Aligns one recording.

        Args:
            audio: The path of an audio or video file. Or samples, as an array or a tensor, with an
                axis for time and perhaps one for channels.
            text: Plain text or subtitles, or the path of a file with them. A string is a path only
                if it ends in .txt, .lab, .srt or .vtt.
            rate: The samples in a second. A file has its own.
            encoding: That of the text's file. By default it is detected.
            track: The file's sound track, from 1. By default the one that has the language's tag.
            end_wildcards: Whether there may be speech before the first word and after the last.
            picture: Where to draw a CTC model's path, such as "talk.png".
        """
        from .audio import TooLong, read_audio, resampled

        model, transcript = self._model, transcript_of(text, encoding)
        is_file = isinstance(audio, str | os.PathLike)
        try:
            if is_file:
                recording = read_audio(
                    Path(audio), model.rate, model.most_seconds, self._language, track
                )
            elif (recording := from_samples(audio, rate)).seconds > model.most_seconds:
                raise TooLong
        except TooLong:
            raise ValueError(
                f"{audio if is_file else 'the audio'} is longer than a transducer's limit of "
                f"{model.most_seconds / 60:.0f} minutes. Cut it, or use a CTC model"
            ) from None
        recording = resampled(recording, model.rate)

        def hear(labels: set[int]) -> Hearing:
            return model.hear(recording.samples, labels)

        timing = time_words(transcript, model.speller, hear, recording, end_wildcards)
        if picture is not None:
            if timing.placement.draw is None:
                raise ValueError("a picture shows a CTC model's path, and this is a transducer")
            timing.placement.draw(Path(picture))
        return Result(timing, recording)


def _load(source: Any, processor: Any, language: str | None, device: Any) -> Model:
    import transformers

    from .language import require_language
    from .model import CtcModel
    from .transducer import TransducerModel

    if language:
        require_language(language)
    if isinstance(source, str):
        config = transformers.AutoConfig.from_pretrained(source)
        name, architecture = source, (config.architectures or ["model with no head"])[0]
    elif isinstance(source, transformers.PreTrainedModel):
        kinds = [x.__name__ for x in type(source).__mro__ if "For" in x.__name__]
        config, name, architecture = source.config, "the model", [*kinds, type(source).__name__][0]
    else:
        raise TypeError(
            f"model must be a name, a folder or a model of transformers, not a "
            f"{type(source).__name__}. For any other CTC model, give its scores to align_scores"
        )
    if architecture.endswith("ForCTC"):
        return CtcModel(source, config, processor, language, device)
    if not architecture.endswith(("ForRNNT", "ForTDT")):
        raise ValueError(f"{name} is a {architecture}, and no CTC or transducer model")
    return TransducerModel(source, config, processor, language, device)


def align_scores(
    log_probs: Any,
    vocabulary: Sequence[str] | Mapping[str, int],
    text: Text,
    frame_seconds: float,
    blank: int = 0,
    audio: Any = None,
    rate: int | None = None,
    *,
    language: str | None = None,
    encoding: str | None = None,
    end_wildcards: bool = True,
) -> Result:
    """Finds when each word of a transcript is spoken, from the scores of any CTC model.

    With arrays and a string, it needs only NumPy.

    Args:
        log_probs: (T, C) log-probabilities or logits of one recording, as an array or a tensor.
        vocabulary: Each class's name, or a dictionary from names to classes. The blank's may be
            left out, as in NeMo. They may be letters with `|`, a space or `<space>` between words,
            or subwords of SentencePiece or WordPiece.
        text: As in `Aligner.align`.
        frame_seconds: The time from one frame to the next.
        blank: The blank's class. -1 is the last.
        audio: The recording's path or samples. It makes the times more exact.
        rate: The samples in a second.
        language: The language in which to spell numbers, such as "en".
        encoding: As in `Aligner.align`.
        end_wildcards: As in `Aligner.align`.

    Examples:
        >>> import numpy as np
        >>> from alignloss.speech import align_scores
        >>> vocabulary = "-|ehnos"
        >>> logits = 20 * np.eye(7)[[vocabulary.index(x) for x in "----o--h-|---n--o-----"]]
        >>> result = align_scores(logits, vocabulary, "Oh no!\\nNonsense, she shone.", 0.02)
        >>> [(line.text, line.confidence) for line in result.lines]
        [('Oh no!', 1.0), ('Nonsense, she shone.', None)]
    """
    scores = as_array(log_probs)
    scores = scores.squeeze() if scores.ndim == 3 and 1 in scores.shape[:2] else scores
    if scores.ndim != 2 or scores.dtype.kind not in "fiu" or not scores.size:
        raise ValueError(
            f"log_probs must be the numbers (frames, classes) of one recording, but has shape "
            f"{scores.shape} and type {scores.dtype}"
        )
    frames, classes = scores.shape
    if not -classes <= operator.index(blank) < classes:
        raise ValueError(f"blank is {blank}, but log_probs has {classes} classes")
    if not 0.001 <= frame_seconds <= 1:
        raise ValueError(f"frame_seconds is {frame_seconds}, but must be seconds, such as 0.02")
    blank %= classes
    names, transcript = Vocabulary(vocabulary, classes, blank), transcript_of(text, encoding)
    if language:
        from .language import require_language

        require_language(language)
    recording = None if audio is None else _recording(audio, rate, language)
    seconds = recording.seconds if recording else frames * frame_seconds
    if not math.isclose(
        seconds, frames * frame_seconds, rel_tol=0.02, abs_tol=0.1 + 4 * frame_seconds
    ):
        raise ValueError(
            f"the audio lasts {seconds:.2f} s, but {frames} frames of {frame_seconds} s last "
            f"{frames * frame_seconds:.2f} s. Check frame_seconds and rate, and cut off any padding"
        )

    best = scores.argmax(1)
    wins = np.bincount(best, minlength=classes)
    if not wins[blank] and wins.max() > frames / 2 > 10:
        raise ValueError(f"blank is {blank}, but class {wins.argmax()} wins most frames: give that")
    names.learn(best[(np.diff(best, prepend=-1) != 0) & (best != blank)].tolist())
    speller = Speller(names, classes, blank, language)

    def hear(labels: set[int]) -> Hearing:
        return CtcHearing(_normalised(scores), speller, labels, float(frame_seconds), seconds)

    return Result(time_words(transcript, speller, hear, recording, end_wildcards), recording)


def _recording(audio: Any, rate: int | None, language: str | None) -> Recording:
    if not isinstance(audio, str | os.PathLike):
        return from_samples(audio, rate)
    with _frameworks.required("av", "speech"):
        from .audio import read_audio
    return read_audio(Path(audio), None, language=language)


def _normalised(scores: NDArray[Any]) -> Iterator[Scores]:
    for start in range(0, len(scores), _BLOCK_FRAMES):
        block = scores[start : start + _BLOCK_FRAMES].astype(np.float32)
        if not np.isfinite(peak := block.max(1, keepdims=True)).all():
            frame = start + np.isfinite(peak).argmin()
            raise ValueError(f"log_probs has NaN, +inf or nothing but -inf in frame {frame}")
        if block.min() >= 0 and np.allclose(block.sum(1), 1, atol=0.01):
            raise ValueError("log_probs holds probabilities: give their logarithms")
        block -= peak
        yield block - np.log(np.exp(block).sum(1, keepdims=True))
