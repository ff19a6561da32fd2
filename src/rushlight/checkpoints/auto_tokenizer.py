"""Builds a checkpoint's tokenizer as Transformers' `AutoTokenizer` does.

`tokenizer.json` alone is not the truth. Transformers takes its vocabulary, puts the steps of the checkpoint's
tokenizer class around it, and then adds the tokens that the other files name.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from tokenizers import Tokenizer, models, pre_tokenizers

from rushlight.checkpoints import bpe, vocabularies
from rushlight.checkpoints.added_tokens import AddedTokens
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.template import ChatTemplate
from rushlight.checkpoints.tokenizer_classes import CLASSES, TokenizerClass, class_name
from rushlight.core.errors import Error, FormatError

_CONFIG = "tokenizer_config.json"
_TOOL_USE = "additional_chat_templates/tool_use.jinja"
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_FORCE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class AutoTokenizer:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._config = repository.json(_CONFIG) or {}
        self._settings, self._model = Settings(self._config, _CONFIG), repository.settings("config.json")
        code = self._settings.get("auto_map", {})
        self._class_name = class_name(
            str(self._model.get("model_type")),
            str(self._settings.get("tokenizer_class") or self._model.get("tokenizer_class", "")),
            has_own_code=not isinstance(code, dict) or "AutoTokenizer" in code,
        )
        try:
            stored = vocabularies.from_tokenizer_json(repository)
            self.tokens = AddedTokens(repository, self._config, stored)
            self.backend = self._build(stored)
            """None if there is no vocabulary."""
        except (Error, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library's panics are not even an `Exception`.
            raise FormatError(f"tokenizer.json or a file beside it is damaged: {error}") from error

    def template(self) -> ChatTemplate | None:
        if source := self._repository.text("chat_template.jinja"):
            # One that takes tools has no second, so the Hub need not be asked.
            tool_use = None if "tools" in source else self._repository.text(_TOOL_USE)
            return ChatTemplate(source, self.tokens.special, tool_use)
        stated = self._settings.get("chat_template")
        # Some multimodal models keep theirs only in their processor's file.
        stated = stated or self._repository.settings("chat_template.json").get("chat_template")
        if isinstance(stated, list):
            stated = {str(one.get("name")): one.get("template") for one in stated if isinstance(one, dict)}
        sources = stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(source, str | None) for source in sources.values()):
            raise FormatError(f"chat_template in {_CONFIG} must be a string")
        source = sources.get("default")
        return ChatTemplate(source, self.tokens.special, sources.get("tool_use")) if source else None

    def clean_up(self, backend: Tokenizer) -> Callable[[str], str]:
        """BPE keeps every space, so there is none to clean up, whatever the checkpoint says."""
        applies = not isinstance(backend.model, models.BPE) or self._settings.get(_FORCE_CLEAN_UP)
        close = _close_spaces if applies and self._settings.get("clean_up_tokenization_spaces") else str
        return (lambda text: _TIMESTAMP.sub("", close(text))) if self._class_name == "Whisper" else close

    def forbidden(self, backend: Tokenizer, template: ChatTemplate | None) -> list[str]:
        """The tokens that `sanitize_control_tokens` keeps a message from writing."""
        if template is None or not self._settings.flag("sanitize_control_tokens"):
            return []
        added, listed = backend.get_added_tokens_decoder().values(), self._settings.get("chat_control_tokens")
        control = listed if isinstance(listed, list) else template.source
        return [token.content for token in added if token.special or token.content in control]

    def _build(self, stored: Tokenizer | None) -> Tokenizer | None:
        kind = CLASSES.get(self._class_name)
        if kind and stored and not kind.suits(stored):
            kind = None
        if kind:
            self.tokens.use_defaults(kind.special_tokens)
        if (backend := stored or self._older_vocabulary(kind)) is None:
            return None
        self.tokens.use_defaults({"pad_token": backend.padding["pad_token"]} if backend.padding else {})
        settings = Settings(self._config | self.tokens.special, _CONFIG)
        if kind:
            backend = _without_added_tokens(backend)
            kind.pipeline(backend, settings)
        self.tokens.add_to(backend, self._class_name)

        if kind and kind.post_processor:
            kind.post_processor(backend, settings)
        elif stored is None:  # Otherwise `tokenizer.json` has the last word on BOS and EOS.
            wanted = {role: text for role, text in self.tokens.special.items() if settings.get(f"add_{role}")}
            bpe.add_bos_and_eos(backend, wanted.get("bos_token"), wanted.get("eos_token"))
        if settings.flag("fix_mistral_regex") and self._may_have_wrong_regex(backend):
            backend.pre_tokenizer[0] = bpe.split(bpe.TEKKEN)
        backend.encode_special_tokens = settings.flag("split_special_tokens")
        # A file saved during training may still cut or pad every text.
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _older_vocabulary(self, kind: TokenizerClass | None) -> Tokenizer | None:
        file = kind.vocabulary if kind else "tokenizer.model"
        if file == "vocab.json":
            return vocabularies.from_vocab_json(self._repository)
        if file == "vocab.txt":
            return vocabularies.from_vocab_txt(self._repository)
        if (model := vocabularies.find_sentencepiece(self._repository, file)) is None:
            return None
        self.tokens.take_from(model, user_defined=kind is not None and not model.is_unigram)
        if file == "sentencepiece.bpe.model":
            return vocabularies.fairseq_unigram(model, self.tokens.special)
        if kind:
            return vocabularies.bpe_by_id(model)
        self.tokens.use_defaults(model.special_tokens)
        if model.add_dummy_prefix:
            self.tokens.match_unnormalized()
        renamed = {number: token.content for number, token in self.tokens.by_id.items()}
        return vocabularies.as_sentencepiece(model, renamed, legacy=self._settings.flag("legacy", True))

    def _may_have_wrong_regex(self, backend: Tokenizer) -> bool:
        """Before version 5, Transformers gave Mistral's large vocabulary another model's pattern."""
        return (
            self._model.get("model_type") in ("mistral", "mistral3", "ministral")
            and str(self._model.get("transformers_version", "4.")).startswith("4.")
            and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)
            and backend.get_vocab_size() > 100_000
        )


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
