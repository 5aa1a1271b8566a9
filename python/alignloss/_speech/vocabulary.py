"""A tokenizer made from nothing but the names of a model's classes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from .spelling import WORD_START

_SEPARATORS = ("|", " ", "<space>")
_SPECIAL = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """It has the members of transformers' tokenizers that `Speller` uses."""

    unk_token_id = -1

    def __init__(self, names: Sequence[str] | Mapping[str, int], classes: int, blank: int) -> None:
        self._names = _list_of(names, classes, blank)
        if sum(name.startswith("##") for name in self._names) > 1:  # WordPiece marks the others.
            self._names = [
                x if _SPECIAL.fullmatch(x) else x[2:] if x.startswith("##") else WORD_START + x
                for x in self._names
            ]
        self._labels = {name: i for i, name in enumerate(self._names) if i != blank}
        has_subwords = any(x.startswith(WORD_START) for x in self._labels)
        separators = [x for x in _SEPARATORS if x in self._labels and not has_subwords]
        self.word_delimiter_token = separators[0] if separators else None
        self._space = WORD_START if has_subwords else self.word_delimiter_token or ""
        self.all_special_ids = [i for x, i in self._labels.items() if _SPECIAL.fullmatch(x)]
        self._longest = max(map(len, self._names))
        self._heard: dict[str, list[int]] = {}

    def learn(self, heard: Iterable[int]) -> None:
        """Many rows of subwords spell a word. The one that the model itself writes is right."""
        words: list[list[int]] = [[]]
        for label in heard:
            if self._names[label].startswith(WORD_START):
                words.append([])
            words[-1].append(label)
        for word in words[1:]:
            self._heard["".join(self._names[label] for label in word)] = word

    def get_vocab(self) -> dict[str, int]:
        return self._labels

    def convert_ids_to_tokens(self, label: int) -> str:
        return self._names[label]

    def __call__(self, text: str, add_special_tokens: bool) -> dict[str, list[int]]:
        words = re.findall(" ?[^ ]+", text)
        return {"input_ids": [x for word in words for x in self._spell(word)]}

    def _spell(self, word: str) -> list[int]:
        """In the fewest tokens. Of those the earliest, which a vocabulary has for the commonest."""
        word = word.replace(" ", self._space)
        if word in self._heard:
            return self._heard[word]
        best: dict[int, list[int]] = {0: []}
        for end in range(1, len(word) + 1):
            ways = [
                [*best[start], self._labels[word[start:end]]]
                for start in range(max(end - self._longest, 0), end)
                if start in best and word[start:end] in self._labels
            ]
            if ways:
                best[end] = min(ways, key=lambda way: (len(way), sum(way)))
        return best.get(len(word), [self.unk_token_id])


def _list_of(names: Sequence[str] | Mapping[str, int], classes: int, blank: int) -> list[str]:
    if isinstance(names, Mapping):
        by_label = {label: name for name, label in names.items()}
        if not all(label in range(classes) for label in by_label):
            raise ValueError(f"vocabulary must map each name to one of the {classes} classes")
        listed = [by_label.get(label, "<unused>") for label in range(classes)]
    else:
        listed = list(names)
        if len(listed) == classes - 1:  # NeMo leaves the blank out.
            listed.insert(blank, "<blank>")
        if len(listed) != classes:
            raise ValueError(
                f"vocabulary has {len(names)} names, but log_probs has {classes} classes. "
                "Its shape must be (frames, classes)"
            )
    if not all(isinstance(name, str) for name in listed):
        raise ValueError("vocabulary must hold the classes' names, as strings")
    return listed
