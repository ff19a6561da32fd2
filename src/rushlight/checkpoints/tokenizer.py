"""A model's own tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.template import ChatTemplate, Messages, Variables
from rushlight.core.errors import FormatError, InputError

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Tokenizer:
    def __init__(self, definition: str, repository: Repository) -> None:
        """`definition` is the text of `tokenizer.json`."""
        config = repository.settings("tokenizer_config.json")
        added = config.section("added_tokens_decoder")
        older = {} if added else repository.json("special_tokens_map.json") or {}
        named = {role: _content(config.get(role) or older.get(role)) for role in _ROLES}
        special = {role: text for role, text in named.items() if text}
        try:
            self.backend = tokenizers.Tokenizer.from_str(definition)
            self._add_missing([added[number] for number in sorted(added, key=int)], list(special.values()))
        except Exception as error:  # The library raises nothing more particular.
            raise FormatError(f"tokenizer.json or tokenizer_config.json is damaged: {error}") from error
        # A file saved during training may still cut or pad every text.
        self.backend.no_truncation()
        self.backend.no_padding()
        source = repository.text("chat_template.jinja") or _default_template(config.get("chat_template"))
        self.template = ChatTemplate(source, special) if source else None
        self.end_id: int | None = self.backend.token_to_id(special.get("eos_token", ""))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError as error:
            raise InputError("the text is not valid Unicode: it holds a lone surrogate") from error
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {error}") from error

    def encode_chat(self, messages: Messages, variables: Variables | None = None) -> list[int]:
        if self.template is None:
            raise InputError(
                "this model has no chat template; give it a plain prompt, or use an instruct model"
            )
        # The template writes the BOS token itself, if the model has one.
        return self.encode(self.template.render(messages, variables), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=True))

    def special_ids(self, texts: Sequence[str]) -> frozenset[int]:
        """The ids of those texts that are tokens which `decode` leaves out."""
        added = self.backend.get_added_tokens_decoder() if texts else {}
        return frozenset(i for i, token in added.items() if token.special and token.content in texts)

    def _add_missing(self, added: Sequence[Mapping[str, Any]], special: Sequence[str]) -> None:
        """Transformers also takes tokens from `tokenizer_config.json`."""
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        for token in [*added, *({"content": text, "special": True, "normalized": False} for text in special)]:
            if token["content"] not in known:
                known.add(token["content"])
                options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
                self.backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])


def read_tokenizer(repository: Repository) -> Tokenizer | None:
    definition = repository.text("tokenizer.json")
    return None if definition is None else Tokenizer(definition, repository)


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _default_template(setting: object) -> str | None:
    """The setting is one template, or a list of named ones."""
    if isinstance(setting, list):
        named = [item for item in setting if isinstance(item, dict) and item.get("name") == "default"]
        setting = named[0].get("template") if named else None
    if setting is not None and not isinstance(setting, str):
        raise FormatError("chat_template in tokenizer_config.json must be a string")
    return setting
