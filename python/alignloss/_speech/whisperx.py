"""`whisperx.align`, with its arguments and the form of its results."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import nltk
import numpy as np
import torch
from whisperx import alignment

from .. import _report
from .boundaries import letter_edges
from .ctc import CtcHearing
from .hearing import NoRoom
from .recording import Recording
from .search import Scores
from .spelling import Speller
from .timing import Time, Timing, time_words
from .transcript import Kind, Transcript, Word, is_speakable
from .vocabulary import Vocabulary

Entry = dict[str, Any]

_FEWEST_SAMPLES = 400  # That wav2vec 2.0 takes.


def align(
    transcript: Iterable[Entry],
    model: torch.nn.Module,
    align_model_metadata: Entry,
    audio: Any,
    device: str,
    interpolate_method: str = "nearest",  # Every word is timed, so nothing is left for it.
    return_char_alignments: bool = False,
    print_progress: bool = False,
    combined_progress: bool = False,
    progress_callback: Callable[[float], object] | None = None,
) -> Entry:
    samples = torch.as_tensor(alignment.load_audio(audio) if isinstance(audio, str) else audio)
    samples = samples[0] if samples.ndim == 2 else samples
    aligner = _Aligner(model, align_model_metadata, device)
    _report.took_over("whisperX's alignment", str(device), "Times are the words' edges.")
    segments, sentences = list(transcript), []
    for done, segment in enumerate(segments, 1):
        percent = 100 * done / len(segments)
        if print_progress:
            print(f"Progress: {50 + percent / 2 if combined_progress else percent:.2f}%...")
        carried = {x: segment[x] for x in ["avg_logprob"] if segment.get(x) is not None}
        try:
            found = aligner.sentences(segment, samples, return_char_alignments)
        except NoRoom as cause:
            alignment.logger.warning(f'Failed to align segment ("{segment["text"]}"): {cause}')
            unchanged = {key: segment[key] for key in ("start", "end", "text")}
            found = [unchanged | {"words": [], "chars": [] if return_char_alignments else None}]
        sentences += [sentence | carried for sentence in found]
        if progress_callback is not None:
            progress_callback(percent)
    return {"segments": sentences, "word_segments": [x for y in sentences for x in y["words"]]}


class _Aligner:
    def __init__(self, model: torch.nn.Module, metadata: Entry, device: str) -> None:
        if metadata["type"] not in ("torchaudio", "huggingface"):
            raise NotImplementedError(f"Align model of type {metadata['type']} not supported.")
        self._model, self._metadata, self._device = model, metadata, device
        self._has_spaces = metadata["language"] not in alignment.LANGUAGES_WITHOUT_SPACES
        self._speller: Speller | None = None
        language = alignment.PUNKT_LANGUAGES.get(metadata["language"], "english")
        resource = f"tokenizers/punkt_tab/{language}.pickle"
        try:
            self._splitter = alignment.nltk_load(resource)
        except LookupError:
            nltk.download("punkt_tab", quiet=True)
            self._splitter = alignment.nltk_load(resource)

    def sentences(self, segment: Entry, samples: torch.Tensor, with_letters: bool) -> list[Entry]:
        text, rate = segment["text"], alignment.SAMPLE_RATE
        first = max(int(segment["start"] * rate), 0)
        part = samples[first : int(segment["end"] * rate)]
        if not text.strip() or len(part) < _FEWEST_SAMPLES:
            raise NoRoom("it has no text, or no audio")
        spans = list(self._splitter.span_tokenize(text))
        pattern = re.compile(r"[^ ]*[^\s][^ ]*" if self._has_spaces else r"\S")
        matches = [list(pattern.finditer(text, *span)) for span in spans]
        words = {match: self._word(match) for match in itertools.chain(*matches)}
        timing = self._time(list(words.values()), part)

        # What is not spoken, such as a dash, lies where the word before it ends.
        edge = next(iter(timing.times.values())).start if timing and timing.times else 0.0
        offset, timed = first / rate, {}
        letters: dict[int, Entry] = {}
        for match, word in words.items():
            mark = Time(edge, edge if timing else len(part) / rate, 0.0)
            time = timing.times.get(word, mark) if timing else mark
            timed[match] = {"word": match[0].strip()} | _numbers(offset, *time)
            if with_letters:
                space = _numbers(offset, edge, time.start, time.confidence)
                if letters:
                    letters.setdefault(match.start() - 1, space)
                spikes = timing.spikes.get(word) if timing else None
                edges = itertools.pairwise(letter_edges(match[0], time.start, time.end, spikes))
                for i, (start, end) in enumerate(edges, match.start()):
                    letters[i] = _numbers(offset, start, end, time.confidence)
            edge = time.end

        sentences = []
        for (start, end), own in zip(spans, matches):
            entries = [timed[match] for match in own]
            sentence = {"start": entries[0]["start"], "end": entries[-1]["end"]}
            sentence |= {"text": text[start:end], "words": entries}
            if with_letters:  # whisperX gives a sentence the space after it.
                places = range(start, min(end + 1, len(text)))
                sentence["chars"] = [{"char": text[i]} | letters.get(i, {}) for i in places]
            sentences.append(sentence)
        return sentences

    def _word(self, match: re.Match[str]) -> Word:
        kind = Kind.SPOKEN if any(map(is_speakable, match[0])) else Kind.UNSPOKEN
        return Word(match[0], match[0].strip(), kind, 1, 0, not self._has_spaces)

    def _time(self, words: list[Word], samples: torch.Tensor) -> Timing | None:
        if not any(word.kind is Kind.SPOKEN for word in words):
            return None
        log_probs, rate = self._log_probs(samples), alignment.SAMPLE_RATE
        frames, classes = log_probs.shape
        if self._speller is None:
            names = {x: i for x, i in self._metadata["dictionary"].items() if i < classes}
            blank = names.get("<pad>", names.get("[pad]", 0))
            self._speller = Speller(Vocabulary(names, classes, blank), classes, blank, None)
        recording = Recording(samples.detach().float().cpu().numpy(), rate)
        step = round(recording.seconds / (frames + 0.75), 2)  # The last samples give no frame.
        speller = self._speller

        def hear(labels: set[int]) -> CtcHearing:
            return CtcHearing([log_probs], speller, labels, step, recording.seconds)

        transcript = Transcript("", "txt", words, [])
        return time_words(transcript, speller, hear, recording, open_ends=True, is_forced=True)

    @torch.inference_mode()
    def _log_probs(self, samples: torch.Tensor) -> Scores:
        output = self._model(samples[None].to(self._device))
        logits = output[0] if self._metadata["type"] == "torchaudio" else output.logits
        return np.asarray(logits[0].float().log_softmax(1).cpu())


def _numbers(offset: float, start: float, end: float, score: float) -> Entry:
    return {
        "start": round(offset + start, 3),
        "end": round(offset + end, 3),
        "score": round(score, 3),
    }
