"""From a typed word to a model's labels."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import Any, NamedTuple

from num2words import num2words

from .language import language_of_numbers
from .transcript import is_speakable

# Four digits may be a year, and a leading zero, a point or a comma can be read in several ways.
_PLAIN_NUMBER = re.compile(r"([^\w$£€.,+-]*)(0|[1-9]\d{0,2}|[1-9]\d{4,14})([^\w%°$£€]*)")
_WORD_START = "\u2581"
_APOSTROPHES = re.compile("[`\u00b4\u2018\u2019\u02bc]")


class Spelling(NamedTuple):
    labels: list[int]
    letters: list[int]  # The places of those that are no punctuation, and so give the word's time.


class Speller:
    def __init__(self, tokenizer: Any, classes: int, blank: int, language: str | None) -> None:
        self._tokenizer, self._language = tokenizer, language and language_of_numbers(language)
        vocabulary = tokenizer.get_vocab()
        self.separator: int | None = vocabulary.get(
            getattr(tokenizer, "word_delimiter_token", None)
        )
        self._word_start: int | None = vocabulary.get(_WORD_START)
        reserved = {blank, tokenizer.unk_token_id, *tokenizer.all_special_ids} - {self.separator}
        self._labels = set(range(classes)) - reserved
        # A model that has both cases would take capitals for an abbreviation.
        letters = [name for name, x in vocabulary.items() if x in self._labels and name.isalpha()]
        self._cases = (str.lower, str.casefold) if any(map(str.islower, letters)) else (str.upper,)
        self.spell = functools.cache(self._spell)

    def name(self, label: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(label))

    def _spell(self, said: str) -> Spelling | None:
        """The form nearest to what was typed that the model has, if there is one."""
        said = _APOSTROPHES.sub("'", said)
        if self._language and (number := _PLAIN_NUMBER.fullmatch(said)):
            try:
                said = number[1] + num2words(int(number[2]), lang=self._language) + number[3]
            except (OverflowError, NotImplementedError):  # Some languages stop sooner.
                return None
        said = "".join(c for c in said if unicodedata.category(c) != "Cf").replace("|", " ")
        bare = "".join(c if _is_part_of_word(c) else " " for c in said)
        bare = " ".join(part.strip("'") for part in bare.split())
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", bare))
        typed = said.strip("'") if self.separator is not None else said
        for text in (typed, bare, unaccented):
            for cased in (text, *(change(text) for change in self._cases)):
                if spelling := self._encode(unicodedata.normalize("NFC", cased)):
                    return spelling
        return None

    def _encode(self, text: str) -> Spelling | None:
        text = " ".join(text.split())
        # With no separator, a word's first token holds the space before it.
        spaced = text if self.separator is not None else f" {text}"
        labels = self._tokenizer(spaced, add_special_tokens=False)["input_ids"]
        if not self._labels.issuperset(labels):
            return None
        # A tokenizer may drop that space before a token that was added to it, such as a digit.
        if self._word_start is not None and labels and self.name(labels[0])[0] != _WORD_START:
            labels = [self._word_start, *labels]
        letters = [i for i, x in enumerate(labels) if any(map(_is_part_of_word, self.name(x)))]
        return Spelling(labels, letters) if letters else None


def _is_part_of_word(character: str) -> bool:
    is_accent = unicodedata.category(character) in ("Mn", "Mc") and character != "\ufe0f"
    return is_speakable(character) or is_accent or character == "'"
