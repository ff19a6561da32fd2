"""Streamed text with known pieces, which Python and the chat page must both give."""

from typing import NamedTuple

from tokenizers import Tokenizer, models

from rushlight.checkpoints import bpe

LLAMA = ["<0xF0>", "<0x9F>", "<0xA6>", "<0x99>"]
ABSENT = "<absent>"
"""An id that the model has and its tokenizer lacks."""


class Vector(NamedTuple):
    tokens: list[str]
    pieces: list[str]
    """One for each token up to any stop string, and then what was held back."""
    stops: tuple[str, ...] = ()
    stopped: bool = False
    preceding: tuple[str, ...] = ()
    is_byte_level: bool = False

    def tokenizer(self):
        """With the ids of the tokens and of the preceding ones."""
        texts = sorted({"<s>", *self.tokens, *self.preceding} - {ABSENT})
        ids = {text: number for number, text in enumerate([*texts, ABSENT])}
        backend = Tokenizer(models.BPE({text: ids[text] for text in texts}, [], unk_token=texts[-1]))
        backend.add_special_tokens(["<s>"])
        backend.decoder = bpe.sentencepiece_decoder(has_prefix_space=True)
        if self.is_byte_level:
            bpe.use_bytes(backend, [])
        return backend, [ids[text] for text in self.tokens], [ids[text] for text in self.preceding]


VECTORS = {
    "characters span tokens": Vector(LLAMA * 2, ["", "", "", "\N{LLAMA}"] * 2 + [""]),
    "a token ends inside a character": Vector(
        ["Ġaä½", "łå", "¥½"], ["", "", " a你好", ""], is_byte_level=True
    ),
    "the last character is cut": Vector([*LLAMA, LLAMA[0]], ["", "", "", "\N{LLAMA}", "", "\ufffd"]),
    "a stray byte": Vector(["a", "ä", "b"], ["a", "", "\ufffdb", ""], is_byte_level=True),
    "only the first space is dropped": Vector(["▁a", "<s>", "▁b", "▁", "▁b"], ["a", "", " b", " ", " b", ""]),
    "an id without text": Vector([ABSENT, "▁a", ABSENT, "▁b"], ["", "a", "", " b", ""]),
    "a continuation keeps its space": Vector(["▁b"], [" b", ""], preceding=("▁a",)),
    "after a character of bytes": Vector(["▁b"], [" b", ""], preceding=tuple(LLAMA)),
    "bytes after bytes": Vector([*LLAMA, "▁b"], ["", "", "", "\N{LLAMA}", " b", ""], preceding=tuple(LLAMA)),
    "the stop that ends first": Vector(["xabcd"], ["xa", ""], ("abcd", "bc"), True),
    "the same, letter by letter": Vector([*"xabcd"], ["x", "", "", "a", ""], ("abcd", "bc"), True),
    "of two that end together, the longer": Vector(["xabc"], ["x", ""], ("bc", "abc"), True),
    "a false start is let go": Vector(
        ["aE", "N", "d\n", "bEN", "D\n\n"], ["a", "", "ENd", "\nb", "", ""], ("END", "\n\n"), True
    ),
    "a stop that overlaps itself": Vector(["aa", "a", "b"], ["", "a", "", ""], ("aab",), True),
    "an unfinished stop is given at the end": Vector(["aEN"], ["a", "EN"], ("END",)),
    "a stop that spans tokens": Vector(["a", *LLAMA, "b"], ["a", "", "", "", "", ""], ("\N{LLAMA}",), True),
    "a stop among the held bytes": Vector(["a.ä"], ["", "a"], (".",), True, is_byte_level=True),
}
