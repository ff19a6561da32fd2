"""What tokenizers from checkpoints and from GGUF files share: the two kinds of BPE, and BOS and EOS."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from rushlight.core.errors import FormatError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece's spelling of a space."""

# The regular expressions by which byte-level models cut text into words, as their makers publish them.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN3_5 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def split(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def use_bytes(backend: Tokenizer, patterns: Sequence[str], *, add_prefix_space: bool = False) -> None:
    """Cut text by each pattern in turn, and spell its bytes as GPT-2 does."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*map(split, patterns), spell])
    backend.decoder = decoders.ByteLevel()


def sentencepiece_decoder(*, has_prefix_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix_space else steps)


def listed_bpe(vocabulary: dict[str, int], merges: Sequence[str], **options: Any) -> models.BPE:
    """Each merge is two tokens with a space between them."""
    # The library checks the two halves, but can abort where they do not join into a token.
    if wrong := [merge for merge in merges if merge.replace(" ", "", 1) not in vocabulary]:
        raise FormatError(f"its tokenizer is damaged: the merge {wrong[0][:40]!r} does not make a token")
    try:
        return models.BPE(vocabulary, [merge.partition(" ")[::2] for merge in merges], **options)
    except Exception as error:  # The library raises nothing more particular.
        raise FormatError(f"its tokenizer is damaged: {str(error)[:200]!r}") from error


def derived_merges(tokens: Iterable[str], halves: Container[str]) -> Iterator[tuple[str, str]]:
    """SentencePiece lists no merges: any two halves make their token. Give the likeliest token first."""
    return (
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in halves and token[cut:] in halves
    )


def surround(backend: Tokenizer, first: Sequence[str], second: Sequence[str], second_type: int = 1) -> None:
    """The tokens around a text, which is "$A", and around the second text of a pair, which is "$B"."""
    single = [f"{item}:0" for item in first]
    pair = [*single, *(f"{item}:{second_type}" for item in second)]
    ids = [(token, backend.token_to_id(token)) for token in {*first, *second} - {"$A", "$B"}]
    try:
        backend.post_processor = processors.TemplateProcessing(single, pair, ids)
    except (TypeError, ValueError) as error:
        raise FormatError(f"its tokenizer cannot add the special tokens of {first!r:.200}") from error


def add_bos_and_eos(backend: Tokenizer, bos: str | None, eos: str | None) -> None:
    before, after = [bos] if bos else [], [eos] if eos else []
    surround(backend, [*before, "$A", *after], [*before, "$B", *after])
