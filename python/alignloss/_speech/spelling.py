"""From a typed word to a model's labels."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from .transcript import is_speakable

# Four digits may be a year, and a leading zero, a point or a comma can be read in several ways.
_PLAIN_NUMBER = re.compile(r"([^\w$£€.,+-]*)(0|[1-9]\d{0,2}|[1-9]\d{4,14})([^\w%°$£€]*)")
WORD_START = "\u2581"
_TATWEEL = "\u0640"  # It only stretches an Arabic word.
_APOSTROPHES = re.compile("[`\u00b4\u2018\u2019\u02bc]")


class Spelling(NamedTuple):
    labels: list[int]
    letters: list[int]  # The places of those that are no punctuation, and so give the word's time.


class Speller:
    def __init__(self, tokenizer: Any, classes: int, blank: int, language: str | None) -> None:
        self._tokenizer, self._language = tokenizer, language
        self.classes, self.blank = classes, blank
        vocabulary = tokenizer.get_vocab()
        self.separator: int | None = vocabulary.get(
            getattr(tokenizer, "word_delimiter_token", None)
        )
        self._word_start: int | None = vocabulary.get(WORD_START)
        reserved = {blank, tokenizer.unk_token_id, *tokenizer.all_special_ids} - {self.separator}
        self._labels = {x for x in vocabulary.values() if x < classes} - reserved
        # A model that has both cases would take capitals for an abbreviation.
        letters = [name for name, x in vocabulary.items() if x in self._labels and name.isalpha()]
        self._cases = (str.lower, str.casefold) if any(map(str.islower, letters)) else (str.upper,)
        self.spell = functools.cache(self._spell)
        self.count_letters = functools.cache(self._count_letters)

    def name(self, label: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(label))

    def _count_letters(self, label: int) -> int:
        is_text = label in self._labels and label != self.separator
        return sum(map(_is_part_of_word, self.name(label))) if is_text else 0

    def _spell(self, said: str, is_joined: bool = False) -> Spelling | None:
        """The form nearest to what was typed that the model has, if there is one."""
        said = _APOSTROPHES.sub("'", said)
        if self._language and (number := _PLAIN_NUMBER.fullmatch(said)):
            from .language import spell_number

            said = number[1] + spell_number(number[2], self._language) + number[3]
        said = "".join(c for c in said if unicodedata.category(c) != "Cf").replace("|", " ")
        bare = "".join(c if _is_part_of_word(c) else " " for c in said.replace(_TATWEEL, ""))
        bare = " ".join(part.strip("'") for part in bare.split())
        typed = said.strip("'") if self.separator is not None else said
        for text in itertools.chain((typed, bare), self._with_fewer_accents(bare)):
            for cased in (text, *(change(text) for change in self._cases)):
                if spelling := self._encode(unicodedata.normalize("NFC", cased), is_joined):
                    return spelling
        return None

    def _with_fewer_accents(self, text: str) -> Iterator[str]:
        """Vowel points are accents too. Those that are part of a letter go last."""
        for form in ("NFC", "NFKD"):
            parts = unicodedata.normalize(form, text)
            yield "".join(c for c in parts if not _is_accent(c) or self._encode(c, True))
        yield "".join(c for c in parts if not _is_accent(c))

    def _encode(self, text: str, is_joined: bool) -> Spelling | None:
        text = " ".join(text.split())
        # With no separator, a word's first token holds the space before it.
        spaced = text if self.separator is not None or is_joined else f" {text}"
        labels = self._tokenizer(spaced, add_special_tokens=False)["input_ids"]
        if not self._labels.issuperset(labels):
            return None
        if is_joined:  # A tokenizer may add that space by itself.
            labels = labels[labels[:1] == [self._word_start] :]
        # It may also drop it before a token that was added to it, such as a digit.
        elif self._word_start is not None and labels and self.name(labels[0])[0] != WORD_START:
            labels = [self._word_start, *labels]
        letters = [i for i, x in enumerate(labels) if self.count_letters(x)]
        return Spelling(labels, letters) if letters else None


def _is_accent(character: str) -> bool:
    return unicodedata.category(character) in ("Mn", "Mc") and character != "\ufe0f"


def _is_part_of_word(character: str) -> bool:
    return is_speakable(character) or _is_accent(character) or character == "'"
