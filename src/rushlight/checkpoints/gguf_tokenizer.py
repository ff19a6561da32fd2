"""The tokenizer, chat template and stop tokens in a GGUF file's metadata, as llama.cpp reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import tokenizers
from tokenizers import AddedToken, models, normalizers

from rushlight.checkpoints import bpe
from rushlight.checkpoints.template import ChatTemplate
from rushlight.checkpoints.tokenizer import Tokenizer
from rushlight.core.errors import Error, FormatError, UnsupportedError
from rushlight.formats.sentencepiece import TokenType

T = TypeVar("T")

_LIMITS = {
    "tokens": 1 << 19,
    "characters of tokens": 1 << 22,
    "merges": 1 << 20,
    "special tokens": 1 << 17,
    "characters of special tokens": 1 << 20,
    "characters of a chat template": 1 << 18,
    # Finding SentencePiece's merges cuts each token at each character.
    "for the sum of the tokens' squared lengths": 1 << 26,
}


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole."""
    add_bos: bool = False


# A file only names its pre-tokenizer, in `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo mpt exaone4 granite-docling": _Splitting((bpe.GPT2,)),
        "smollm starcoder refact command-r exaone": _Splitting((r"\p{N}", bpe.GPT2)),
        "llama-bpe llama3 llama-v3 lfm2 falcon3": _Splitting((bpe.LLAMA3,), ignore_merges=True, add_bos=True),
        "dbrx smaug-bpe": _Splitting((bpe.LLAMA3,)),
        "glm4": _Splitting((bpe.LLAMA3,), ignore_merges=True),
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan": _Splitting((bpe.QWEN2,)),
        "qwen35": _Splitting((bpe.QWEN3_5,)),
        "tekken pixtral": _Splitting((bpe.TEKKEN,), ignore_merges=True, add_bos=True),
        "gpt-4o llama4 minimax-m2": _Splitting((bpe.GPT4O,)),
        "deepseek-v3 hunyuan-dense": _Splitting(bpe.DEEPSEEK3),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}

# The keys of the special tokens, by the names that templates know them by. The misspelling is GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}

# A file names one end of text at most, so llama.cpp also knows the others by their spelling.
_ENDS = {
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
}
# These end a fill-in-the-middle completion. A spelling counts only if the file lacks the key.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_REMEDY = "name the original model's tokenizer with tokenizer= (--tokenizer)"


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """None if the file has no vocabulary."""
    file = _Vocabulary(metadata)
    if file.model in ("none", "no_vocab"):
        return None
    if file.model not in _MODELS:
        raise UnsupportedError(
            f"its tokenizer is of the kind {file.model[:40]!r}, which is not read; {_REMEDY}"
        )
    if not file.tokens or len(file.ids) != len(file.tokens):
        raise _damaged("it has no tokens, or holds one twice")
    backend, usually_adds_bos = _MODELS[file.model](file)
    backend.add_tokens(file.added_tokens())

    ids = {role: file.id_of(key) for role, key in _ROLES.items()}
    special = {f"{role}_token": file.tokens[i] for role, i in ids.items() if i is not None}
    # Gemma 4 needs its BOS, and its first files wrongly say that it does not.
    adds_bos = file.model == "gemma4" or file.get("ggml.add_bos_token", usually_adds_bos)
    bos = special.get("bos_token") if adds_bos else None
    eos = special.get("eos_token") if file.get("ggml.add_eos_token", False) else None
    bpe.add_bos_and_eos(backend, bos, eos)

    source, tool_use = file.template("chat_template", bos), file.template("chat_template.tool_use", bos)
    template = ChatTemplate(source, special, tool_use) if source else None
    return Tokenizer(backend, template, ids["eos"], stop_ids=file.stop_ids())


def gguf_stop_ids(metadata: Mapping[str, Any]) -> frozenset[int]:
    return _Vocabulary(metadata).stop_ids()


class _Vocabulary:
    """The keys under `tokenizer.`, with their types checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = self.get("ggml.model", "none")
        tokens = self.array("tokens", str)
        _check_limit(len(tokens), "tokens")
        _check_limit(sum(map(len, tokens)), "characters of tokens")
        self.tokens = [text or f"[EMPTY_{i}]" for i, text in enumerate(tokens)] if "" in tokens else tokens
        self.types = self.per_token("token_type", int) or [TokenType.NORMAL] * len(tokens)
        # The converter pads the vocabulary to the embedding's size. Those ids have no text.
        while self.tokens and self.types[-1] == TokenType.UNUSED and self.tokens[-1].startswith("[PAD"):
            del self.tokens[-1], self.types[-1]
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    def get(self, key: str, default: T) -> T:
        value = self._metadata.get(f"tokenizer.{key}", default)
        if type(value) is not type(default):
            raise _damaged(
                f"tokenizer.{key} must be of type {type(default).__name__}, not {type(value).__name__}"
            )
        return value

    def array(self, key: str, *kinds: type) -> list[Any]:
        """A GGUF array's items all have one type."""
        items: list[Any] = self.get(f"ggml.{key}", [])
        if items and type(items[0]) not in kinds:
            raise _damaged(f"tokenizer.ggml.{key} must hold items of type {kinds[0].__name__}")
        return items

    def per_token(self, key: str, *kinds: type) -> list[Any]:
        items = self.array(key, *kinds)
        if 0 < len(items) < len(self.tokens):
            raise _damaged(f"tokenizer.ggml.{key} is shorter than the list of tokens")
        return items[: len(self.tokens)]

    def merges(self) -> list[str]:
        if "tokenizer.ggml.merges" not in self._metadata:
            raise _damaged("it has no merges")
        merges = self.array("merges", str)
        _check_limit(len(merges), "merges")
        return merges

    def fallback(self) -> dict[str, Any]:
        """A character that is no token is spelt in bytes, or failing that is unknown."""
        unknown = None if (number := self.id_of("unknown")) is None else self.tokens[number]
        return {"byte_fallback": True, "fuse_unk": True} | ({"unk_token": unknown} if unknown else {})

    def template(self, key: str, bos: str | None) -> str:
        """llama.cpp adds the BOS to a chat too, so publishers take it out of the template."""
        source = self.get(key, "")
        _check_limit(len(source), "characters of a chat template")
        if not source or not bos or "bos_token" in source or bos in source:
            return source
        return "{{ bos_token }}{# Jinja drops the line break after a comment. #}\n" + source

    def id_of(self, role: str) -> int | None:
        """None also for an id beyond the vocabulary, which is how some files say so."""
        usual = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        number = self.get(f"ggml.{role}_token_id", usual)
        return number if number >= 0 and (number < len(self.tokens) or not self.tokens) else None

    def stop_ids(self) -> frozenset[int]:
        ends = {text for text in _ENDS if text in self.ids}
        if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
            ends.discard("<|end|>")  # In gpt-oss it ends only one channel of a reply.
        if "<|tool_response>" in ends:
            ends.discard("</s>")  # In Gemma 4 it is HTML.
        for role, spellings in _CODE_ENDS.items():
            if self.id_of(role) is None:
                ends.update([text for text in spellings if text in self.ids][:1])
        named = map(self.id_of, ("eos", "eot", "eom", *_CODE_ENDS))
        return frozenset([*(self.ids[text] for text in ends), *(i for i in named if i is not None)])

    def added_tokens(self) -> list[AddedToken]:
        """Those that are matched before the text is split. An end of turn is special, whatever its type."""
        whole = (TokenType.UNKNOWN.value, TokenType.CONTROL.value, TokenType.USER_DEFINED.value)
        kinds = {self.tokens[i]: kind for i, kind in enumerate(self.types) if kind in whole}
        kinds |= {self.tokens[i]: TokenType.CONTROL for i in self.stop_ids() if self.tokens[i] in _ENDS}
        _check_limit(len(kinds), "special tokens")
        _check_limit(sum(map(len, kinds)), "characters of special tokens")
        # Phi-3's tokens swallow the spaces after them. GGUF cannot say so, so llama.cpp goes by the name.
        name = str(self._metadata.get("general.name")).lower()
        greedy = kinds.keys() - {"<unk>", "<s>", "<|endoftext|>"} if "phi3" in name or "phi-3" in name else ()
        return [
            AddedToken(text, rstrip=text in greedy, normalized=False, special=kind != TokenType.USER_DEFINED)
            for text, kind in kinds.items()
        ]


def _byte_level(file: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    name = file.get("ggml.pre", "default")
    if name == "default":
        raise UnsupportedError(
            f"it does not say how its tokenizer splits words; get a newer file, or {_REMEDY}"
        )
    if (splitting := PRE_TOKENIZERS.get(name)) is None:
        raise UnsupportedError(f"its pre-tokenizer {name[:40]!r} is not implemented; {_REMEDY}")
    model = bpe.listed_bpe(file.ids, file.merges(), ignore_merges=splitting.ignore_merges)
    backend = tokenizers.Tokenizer(model)
    if file.get("ggml.normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    bpe.use_bytes(backend, splitting.patterns)
    return backend, splitting.add_bos


def _sentencepiece(file: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    _check_limit(sum(len(text) ** 2 for text in file.tokens), "for the sum of the tokens' squared lengths")
    scores, ranked = file.per_token("scores", float, int), file.tokens
    # A file made from tokenizer.json gives all one score. Their order is then the model's.
    if len(set(scores)) > 1:
        # Runs of spaces tie. SentencePiece then merges from the left, which extends the longest.
        order = sorted(range(len(ranked)), key=lambda i: (-scores[i], -len(file.tokens[i])))
        ranked = [file.tokens[i] for i in order]
    merges = list(islice(bpe.derived_merges(ranked, file.ids), _LIMITS["merges"] + 1))
    _check_limit(len(merges), "merges")
    model = models.BPE(file.ids, merges, **file.fallback())
    return _with_spaces(model, has_prefix=file.get("ggml.add_space_prefix", True)), True


def _gemma4(file: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    return _with_spaces(bpe.listed_bpe(file.ids, file.merges(), **file.fallback()), has_prefix=False), True


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _with_spaces(model: models.BPE, *, has_prefix: bool) -> tokenizers.Tokenizer:
    """With `has_prefix`, a space goes before the text, and again after each special token."""
    backend, spell = tokenizers.Tokenizer(model), normalizers.Replace(" ", bpe.SPACE)
    backend.normalizer = (
        normalizers.Sequence([normalizers.Prepend(bpe.SPACE), spell]) if has_prefix else spell
    )
    backend.decoder = bpe.sentencepiece_decoder(has_prefix_space=has_prefix)
    return backend


def _check_limit(count: int, what: str) -> None:
    if count > _LIMITS[what]:
        raise UnsupportedError(f"its tokenizer is over the limit of {_LIMITS[what]:,} {what}; {_REMEDY}")


def _damaged(cause: str) -> Error:
    return FormatError(f"its tokenizer is damaged: {cause}; download it again, or {_REMEDY}")
