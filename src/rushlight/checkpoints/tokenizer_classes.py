"""Transformers' tokenizer classes. Each keeps a checkpoint's vocabulary, and puts its own steps around it."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from rushlight.checkpoints import bpe
from rushlight.checkpoints.settings import Settings

Step = Callable[[Tokenizer, Settings], None]
"""Changes a tokenizer. In the settings, each special token is a string."""


@dataclass(frozen=True)
class TokenizerClass:
    vocabulary: str
    """The file that holds its vocabulary where there is no `tokenizer.json`."""
    special_tokens: Mapping[str, str]
    """Those that it has unless the checkpoint says otherwise."""
    pipeline: Step
    """Sets all that comes before the model and after it, except the post-processor."""
    post_processor: Step | None = None
    """Otherwise the checkpoint's own stays."""

    def suits(self, stored: Tokenizer) -> bool:
        """Many checkpoints name a class for another kind of vocabulary, which would garble theirs."""
        kinds = {"vocab.txt": models.WordPiece, "sentencepiece.bpe.model": models.Unigram}
        is_byte_level = '"ByteLevel"' in _describe(stored.pre_tokenizer) + _describe(stored.decoder)
        kind = kinds.get(self.vocabulary, models.BPE)
        return isinstance(stored.model, kind) and is_byte_level == (self.vocabulary == "vocab.json")


def _describe(step: normalizers.Normalizer | None) -> str:
    """As `tokenizer.json` has it."""
    return "{}" if step is None else str(step.__getstate__(), "utf-8")


def _reset_bpe(backend: Tokenizer, *, byte_fallback: bool = False, unk_token: str | None = None) -> None:
    model = backend.model
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token, model.ignore_merges = unk_token, False


def _llama(backend: Tokenizer, settings: Settings) -> None:
    """Unless it is `legacy`, a space goes only before the text, and not after each special token."""
    _reset_bpe(backend, byte_fallback=True)
    has_prefix = settings.flag("add_prefix_space", True)
    scheme = "never" if not has_prefix else "always" if settings.flag("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = bpe.sentencepiece_decoder(has_prefix_space=has_prefix)


def _gemma(backend: Tokenizer, settings: Settings) -> None:
    _reset_bpe(backend, byte_fallback=True, unk_token=settings.get("unk_token"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", bpe.SPACE), None
    backend.decoder = bpe.sentencepiece_decoder(has_prefix_space=False)


def _gpt2(backend: Tokenizer, settings: Settings) -> None:
    _reset_bpe(backend)
    backend.normalizer, backend.decoder = None, decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space"))


def _qwen(pattern: str, backend: Tokenizer, settings: Settings) -> None:
    _reset_bpe(backend)
    backend.normalizer = normalizers.NFC()
    bpe.use_bytes(backend, [pattern], add_prefix_space=settings.flag("add_prefix_space"))


def _bert(backend: Tokenizer, settings: Settings) -> None:
    model = backend.model
    model.unk_token, model.continuing_subword_prefix = settings.get("unk_token"), "##"
    model.max_input_chars_per_word = 100
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.flag("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _xlm_roberta(backend: Tokenizer, settings: Settings) -> None:
    """Of the checkpoint's normalizers, only SentencePiece's table of characters stays."""
    stored = json.loads(_describe(backend.normalizer))
    tables = [
        table for step in stored.get("normalizers", [stored]) if (table := step.get("precompiled_charsmap"))
    ]
    backend.normalizer = normalizers.Precompiled(base64.b64decode(tables[0])) if tables else None
    scheme = "always" if settings.flag("add_prefix_space", True) else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _bert_tokens(backend: Tokenizer, settings: Settings) -> None:
    first, last = settings.get("cls_token"), settings.get("sep_token")
    bpe.surround(backend, [first, "$A", last], ["$B", last])


def _roberta_tokens(roles: tuple[str, str], backend: Tokenizer, settings: Settings) -> None:
    first, last = map(settings.get, roles)
    bpe.surround(backend, [first, "$A", last], [last, "$B", last], second_type=0)


def _whisper_tokens(backend: Tokenizer, settings: Settings) -> None:
    if settings.get("language") and isinstance(backend.post_processor, processors.TemplateProcessing):
        return  # The settings name a language in English, but the saved prefix holds its token.
    task = [f"<|{settings.get('task')}|>"] if settings.get("task") else []
    untimed = [] if settings.flag("predict_timestamps") else ["<|notimestamps|>"]
    end = settings.get("eos_token")
    bpe.surround(backend, ["<|startoftranscript|>", *task, *untimed, "$A", end], ["$B", end])


def _roles(**texts: str) -> dict[str, str]:
    return {f"{role}_token": text for role, text in texts.items()}


_END = "<|endoftext|>"
_GPT2 = _roles(bos=_END, eos=_END, unk=_END)
_QWEN = _roles(eos=_END, unk=_END, pad=_END)
_BERT = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_GEMMA = _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_cls_and_sep = partial(_roberta_tokens, ("cls_token", "sep_token"))
_bos_and_eos = partial(_roberta_tokens, ("bos_token", "eos_token"))

# By their names, without "Tokenizer" or "TokenizerFast". Any other class leaves `tokenizer.json` as it is.
CLASSES = {
    "Llama": TokenizerClass("tokenizer.model", _roles(bos="<s>", eos="</s>", unk="<unk>"), _llama),
    "Gemma": TokenizerClass("tokenizer.model", _GEMMA, _gemma),
    "GPT2": TokenizerClass("vocab.json", _GPT2, _gpt2),
    "CodeGen": TokenizerClass("vocab.json", _GPT2, _gpt2),
    "Qwen2": TokenizerClass("vocab.json", _QWEN, partial(_qwen, bpe.QWEN2)),
    "Qwen3_5": TokenizerClass("vocab.json", _QWEN, partial(_qwen, bpe.QWEN3_5)),
    "Whisper": TokenizerClass("vocab.json", _GPT2, _gpt2, _whisper_tokens),
    "Roberta": TokenizerClass("vocab.json", _ROBERTA, _gpt2, _cls_and_sep),
    "Bert": TokenizerClass("vocab.txt", _BERT, _bert, _bert_tokens),
    "DistilBert": TokenizerClass("vocab.txt", _BERT, _bert, _bert_tokens),
    "MPNet": TokenizerClass("vocab.txt", _ROBERTA | _roles(unk="[UNK]"), _bert, _cls_and_sep),
    "XLMRoberta": TokenizerClass("sentencepiece.bpe.model", _ROBERTA, _xlm_roberta, _bos_and_eos),
}

# The class of each `model_type`, for a checkpoint that names none.
_USUAL = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text"), "Gemma"),
    **dict.fromkeys(("qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "Qwen2"),
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "Bert"),
    **dict.fromkeys(("gpt2", "phi"), "GPT2"),
    "qwen3_5_text": "Qwen3_5",
    "whisper": "Whisper",
    "roberta": "Roberta",
    "mpnet": "MPNet",
    "xlm-roberta": "XLMRoberta",
}
# Checkpoints of these types so often name a wrong class that theirs is not heeded.
_FORCED = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3", "phimoe"), ""),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "granitemoeshared"), ""),
    **dict.fromkeys(("modernbert", "xlm-roberta-xl"), ""),
}


def class_name(model_type: str, named: str, *, has_own_code: bool) -> str:
    """`has_own_code` says that the checkpoint brings a class of its own, which is never run."""
    if model_type in _FORCED and not (has_own_code and named):
        return _FORCED[model_type]
    return named.removesuffix("Fast").removesuffix("Tokenizer") or _USUAL.get(model_type, "")
