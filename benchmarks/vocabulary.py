"""A made-up BPE vocabulary that is as costly to load as Llama 3's, with 2.2 merges a token."""

from itertools import cycle, islice, product
from typing import NamedTuple

from tokenizers import pre_tokenizers

_SYLLABLES = [consonant + vowel for consonant, vowel in zip("bcdfghjklmnpqrstvwx", cycle("aeiou"))]
_MERGES_A_TOKEN = 280_147 / 128_256


class Vocabulary(NamedTuple):
    tokens: list[str]
    merges: list[tuple[str, str]]


def make_vocabulary(size: int) -> Vocabulary:
    """The 256 bytes, and then ever longer words, which can be merged at any syllable."""
    every_word = (word for length in range(1, 6) for word in product(_SYLLABLES, repeat=length))
    words = list(islice(every_word, size - 256))
    merges = [("".join(word[:cut]), "".join(word[cut:])) for word in words for cut in range(1, len(word))]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, words)]
    return Vocabulary(tokens, merges[: round(size * _MERGES_A_TOKEN)])
