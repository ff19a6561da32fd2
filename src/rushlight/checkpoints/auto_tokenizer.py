"""Builds a checkpoint's tokenizer as Transformers' `AutoTokenizer` does.

`tokenizer.json` alone is not the truth. Transformers takes its vocabulary, puts the steps of the checkpoint's
tokenizer class around it, and then adds the tokens that any of four files name.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from rushlight.checkpoints import bpe, vocabularies
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.template import ChatTemplate
from rushlight.checkpoints.tokenizer_classes import CLASSES, TokenizerClass, class_name
from rushlight.core.errors import Error, FormatError
from rushlight.formats.sentencepiece import TokenType

Token = str | AddedToken

_CONFIG = "tokenizer_config.json"
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_FORCE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class TokenizerFiles:
    """`build` comes first, since the vocabulary's file can name special tokens too."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._config = repository.json(_CONFIG) or {}
        self._settings = Settings(self._config, _CONFIG)
        model, code = repository.settings("config.json"), self._settings.get("auto_map", {})
        self._class_name = class_name(
            str(model.get("model_type")),
            str(self._settings.get("tokenizer_class") or model.get("tokenizer_class", "")),
            has_own_code=not isinstance(code, dict) or "AutoTokenizer" in code,
        )
        self._added: dict[int, AddedToken] = {}
        self._named: dict[str, Token | None] = {}
        """The special tokens by role, such as `bos_token`. None overrules a default."""
        self._extra: list[Token | None] = []
        """The special tokens that have no role."""
        self._additional: list[Token | None] = []
        """The same under their older name. They count only where there are no others."""

    @property
    def special_tokens(self) -> dict[str, str]:
        return {role: str(token) for role, token in self._named.items() if token}

    def build(self) -> Tokenizer | None:
        try:
            return self._build()
        except (Error, KeyboardInterrupt, SystemExit):
            raise
        except (
            BaseException
        ) as error:  # The library raises plain `Exception`, and its panics are not even that.
            raise FormatError(f"tokenizer.json or a file beside it is damaged: {error}") from error

    def template(self) -> ChatTemplate | None:
        if source := self._repository.text("chat_template.jinja"):
            is_enough = "tools" in source  # Then the Hub need not be asked for another.
            tool_use = (
                None if is_enough else self._repository.text("additional_chat_templates/tool_use.jinja")
            )
            return ChatTemplate(source, self.special_tokens, tool_use)
        # Some multimodal models keep theirs only in their processor's file.
        stated = self._settings.get("chat_template")
        stated = stated or self._repository.settings("chat_template.json").get("chat_template")
        if isinstance(stated, list):
            stated = {
                str(item.get("name")): item.get("template") for item in stated if isinstance(item, dict)
            }
        sources = stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(source, str | None) for source in sources.values()):
            raise FormatError(f"chat_template in {_CONFIG} must be a string")
        source = sources.get("default")
        return ChatTemplate(source, self.special_tokens, sources.get("tool_use")) if source else None

    def clean_up(self, backend: Tokenizer) -> Callable[[str], str]:
        """BPE keeps every space, so there is none to clean up, whatever the checkpoint says."""
        applies = not isinstance(backend.model, models.BPE) or self._settings.get(_FORCE_CLEAN_UP)
        close = _close_spaces if applies and self._settings.get("clean_up_tokenization_spaces") else str
        return (lambda text: _TIMESTAMP.sub("", close(text))) if self._class_name == "Whisper" else close

    def forbidden(self, backend: Tokenizer, template: ChatTemplate | None) -> list[str]:
        if template is None or not self._settings.flag("sanitize_control_tokens"):
            return []
        added, listed = backend.get_added_tokens_decoder().values(), self._settings.get("chat_control_tokens")
        control = listed if isinstance(listed, list) else template.source
        return [token.content for token in added if token.special or token.content in control]

    def _build(self) -> Tokenizer | None:
        kind, stored = CLASSES.get(self._class_name), vocabularies.from_tokenizer_json(self._repository)
        kind = kind if kind is None or stored is None or kind.suits(stored) else None
        self._read_tokens(stored)
        if (backend := stored or self._older_vocabulary(kind)) is None:
            return None
        padding = {"pad_token": backend.padding["pad_token"]} if backend.padding and not kind else {}
        self._named = (
            dict.fromkeys(_ROLES) | padding | dict(kind.special_tokens if kind else {}) | self._named
        )
        settings = Settings(self._config | self._named | self.special_tokens, _CONFIG)
        if kind:
            backend = _without_added_tokens(backend)
            kind.pipeline(backend, settings)
        self._add_tokens(backend)
        if kind and kind.post_processor:
            kind.post_processor(backend, settings)
        elif stored is None:  # Otherwise `tokenizer.json` has the last word on BOS and EOS.
            ends = (settings.get(role) if settings.flag(f"add_{role}") else None for role in _ROLES[:2])
            bpe.add_bos_and_eos(backend, *ends)
        if settings.flag("fix_mistral_regex") and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
            backend.pre_tokenizer[0] = bpe.split(bpe.TEKKEN)
        backend.encode_special_tokens = settings.flag("split_special_tokens")
        # A file saved during training may still cut or pad every text.
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _read_tokens(self, stored: Tokenizer | None) -> None:
        """Where the config lists the added tokens, no other file's count."""
        config, is_listed = self._config, "added_tokens_decoder" in self._config
        older = {} if is_listed else self._repository.json("special_tokens_map.json") or {}
        extras = [config.get(_EXTRA) or config.get(_ADDITIONAL), older.get(_EXTRA)]

        roles = {key: value for key, value in (config | older).items() if key.endswith("_token")}
        # The roles that are a model's own come last, and there the config outranks the older file.
        own = {key: config[key] for key in roles if key not in _ROLES and isinstance(config.get(key), str)}
        for extra in extras:
            own |= extra if isinstance(extra, dict) else {}
        roles = {key: value for key, value in roles.items() if key in older or key not in own} | own
        self._named = {key: _special(value) for key, value in roles.items() if not isinstance(value, bool)}
        self._extra = [_special(token) for extra in extras if isinstance(extra, list) for token in extra]
        self._additional = [_special(token) for token in (config | older).get(_ADDITIONAL) or ()]

        if is_listed:
            listed = self._settings.section("added_tokens_decoder")
            self._added = {int(number): _added_token(token) for number, token in listed.items()}
            return
        counted = [role for role in _ROLES if role in older or isinstance(config.get(role), str)]
        special = {str(token) for token in [*map(self._named.get, counted), *self._extra] if token}
        for text, number in (self._repository.json("added_tokens.json") or {}).items():
            self._added[number] = AddedToken(text, special=text in special, normalized=text not in special)
        self._added |= stored.get_added_tokens_decoder() if stored else {}

    def _older_vocabulary(self, kind: TokenizerClass | None) -> Tokenizer | None:
        file = kind.vocabulary if kind else "tokenizer.model"
        if file == "vocab.json":
            return vocabularies.from_vocab_json(self._repository)
        if file == "vocab.txt":
            return vocabularies.from_vocab_txt(self._repository)
        if (model := vocabularies.find_sentencepiece(self._repository, file)) is None:
            return None
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED)[: 2 if kind and not model.is_unigram else 1]
        pieces = (piece for piece in model.pieces if piece.type in whole)
        self._additional = [AddedToken(p.text, normalized=False, special=p.type == whole[0]) for p in pieces]
        if kind and file == "sentencepiece.bpe.model":
            return vocabularies.fairseq_unigram(model, {**kind.special_tokens, **self.special_tokens})
        if kind:
            return vocabularies.bpe_by_id(model)
        self._named = model.special_tokens | self._named
        for token in self._added.values() if model.add_dummy_prefix else ():
            token.__setstate__(token.__getstate__() | {"normalized": False})
        renamed = {number: token.content for number, token in self._added.items()}
        return vocabularies.as_sentencepiece(model, renamed, legacy=self._settings.flag("legacy", True))

    def _add_tokens(self, backend: Tokenizer) -> None:
        """Those that the vocabulary lacks take the next free ids, in this order."""
        tokens = [token for _, token in sorted(self._added.items())]
        known = {token.content for token in [*backend.get_added_tokens_decoder().values(), *tokens]}
        stated = [*self._named.items(), *((None, token) for token in self._extra or self._additional)]
        for role, token in stated:
            if token and str(token) not in known:
                tokens.append(self._usual_options(role, token) if isinstance(token, str) else token)
        named = set(self.special_tokens.values())
        for token in tokens:
            token.special = token.special or token.content in named
        if self._class_name == "Qwen2":  # It resets the options of every special token.
            tokens += [AddedToken(str(token), special=True) for _, token in stated if token]
        backend.add_tokens(tokens)

    def _usual_options(self, role: str | None, text: str) -> AddedToken:
        return AddedToken(text, special=True, lstrip=(self._class_name, role) == ("MPNet", "mask_token"))


def _added_token(fields: Mapping[str, Any]) -> AddedToken:
    return AddedToken(fields["content"], **{name: fields[name] for name in _OPTIONS if name in fields})


def _special(stated: str | Mapping[str, Any] | None) -> Token | None:
    return _added_token({"special": True, **stated}) if isinstance(stated, Mapping) else stated


def _without_added_tokens(stored: Tokenizer) -> Tokenizer:
    """It shares the stored one's model, which is slow to build."""
    backend = Tokenizer(stored.model)
    backend.normalizer, backend.post_processor = stored.normalizer, stored.post_processor
    return backend


def _close_spaces(text: str) -> str:
    """Takes out the spaces that splitting words put before punctuation and contractions."""
    for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
        text = text.replace(spaced, spaced.strip())
    return text
