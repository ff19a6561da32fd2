"""A made-up BPE vocabulary that is as costly to load as Llama 3's: 2.2 merges a token, and 17 MB as JSON."""

from itertools import cycle, islice, product
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SYLLABLES = [consonant + vowel for consonant, vowel in zip("bcdfghjklmnpqrstvwx", cycle("aeiou"))]
_MERGES_A_TOKEN = 280_147 / 128_256


class Vocabulary(NamedTuple):
    tokens: list[str]
    merges: list[tuple[str, str]]

    def write_tokenizer(self, folder: Path) -> None:
        numbers = {token: number for number, token in enumerate(self.tokens)}
        tokenizer = Tokenizer(models.BPE(numbers, self.merges, ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))


def make_vocabulary(size: int) -> Vocabulary:
    """The 256 bytes, and then ever longer words, which can be merged at any syllable."""
    every_word = (word for length in range(1, 6) for word in product(_SYLLABLES, repeat=length))
    words = list(islice(every_word, size - 256))
    merges = [("".join(word[:cut]), "".join(word[cut:])) for word in words for cut in range(1, len(word))]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, words)]
    return Vocabulary(tokens, merges[: round(size * _MERGES_A_TOKEN)])
