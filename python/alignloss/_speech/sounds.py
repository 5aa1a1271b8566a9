"""The broad kinds of sound that a spelling suggests.

It needs no dictionary. A wrong guess costs little, as the search for boundaries may pass over any
sound, and asks of it only whether it is louder or more hissing than its neighbours.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import NamedTuple


class Sound(NamedTuple):
    sonority: float  # On phonetics' scale of how loud a sound is: 1 for a vowel, 0 for silence.
    hiss: float = 0
    is_closure: bool = False  # A stop begins with a short silence.
    is_often_mute: bool = False
    is_any_length: bool = False


UNKNOWN = Sound(0.6)
WILD = Sound(0.6, is_any_length=True)

# The first that matches is taken.
_SPELLINGS = {
    r"(?<=\w[^aeiou])(?<!^th)(?<!^sh)e(?=[sd]?$)": Sound(1, is_often_mute=True),
    r"[aeiou]+(?:[yw](?![aeiou]))?(?:gh)?|(?<=.)y": Sound(1),
    r"l+|r+|wh?|y": Sound(0.7),
    r"ng$|[mn]+": Sound(0.45),
    r"s[sh]?|z+|c(?=[eiy])|(?<=c)h|j|x|t(?=io)": Sound(0.1, hiss=1),
    r"th|ph|f+|v": Sound(0.1, hiss=0.3),
    r"h": Sound(0.3),
    r"ck|tt|pp|dd|bb|gg|[ptkbdgcq]": Sound(-0.15, hiss=0.2, is_closure=True),
    r"[^\W_]": UNKNOWN,
}
_SOUNDS, _PATTERN = [*_SPELLINGS.values()], re.compile("|".join(f"({x})" for x in _SPELLINGS))
# Other letters go to a Latin one of their kind. Their e is never mute, so it becomes an a.
_LIKE_LATIN = str.maketrans(
    "абвгдежзиклмнопрстуфхцчшщыэюяієъьαβγδεζηθικλμνξοπρσςτυφχψωæøœßłðþıéèêěęė",
    "abvgdazziklmnoprstufhssssiauaia''avvvazifiklmnxoprsstiffsoaooswvfiaaaaaa",
)


@functools.lru_cache(maxsize=2**16)
def sounds_of(word: str) -> list[tuple[int, Sound]]:
    """Each with the place of its first letter."""
    latin = (x.lower()[0].translate(_LIKE_LATIN) for x in word)
    plain = "".join(unicodedata.normalize("NFD", x)[0].translate(_LIKE_LATIN) for x in latin)
    found = [(x.start(), _SOUNDS[(x.lastindex or 0) - 1]) for x in _PATTERN.finditer(plain)]
    return found or [(0, UNKNOWN)]
