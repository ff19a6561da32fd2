"""The tokens that a checkpoint adds to its vocabulary. Four files can name them, and may disagree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from rushlight.checkpoints.repository import Repository
from rushlight.formats.sentencepiece import SentencePiece, TokenType

Token = str | AddedToken | None

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class AddedTokens:
    """Where the files disagree, the one that Transformers heeds wins."""

    def __init__(self, repository: Repository, config: dict[str, Any], stored: Tokenizer | None) -> None:
        """`config` is `tokenizer_config.json`. Where it lists the added tokens, no other file counts."""
        listed = config.get("added_tokens_decoder")
        older = (repository.json("special_tokens_map.json") or {}) if listed is None else {}
        extras = [config.get(_EXTRA) or config.get(_ADDITIONAL), older.get(_EXTRA)]

        self._roles = _read_roles(config, older, extras)
        """The special tokens by role, such as `bos_token`. None overrules a default."""
        self._extra = [_special(token) for extra in extras if isinstance(extra, list) for token in extra]
        """The special tokens that have no role."""
        self._additional = [_special(token) for token in (config | older).get(_ADDITIONAL) or ()]
        """The same under their older name. They count only where there are no others."""
        self.by_id = {int(number): _added_token(token) for number, token in (listed or {}).items()}

        if listed is None:
            counted = [role for role in _ROLES if role in older or isinstance(config.get(role), str)]
            special = {str(token) for token in [*map(self._roles.get, counted), *self._extra] if token}
            for text, number in (repository.json("added_tokens.json") or {}).items():
                self.by_id[number] = AddedToken(text, special=text in special, normalized=text not in special)
            self.by_id |= stored.get_added_tokens_decoder() if stored else {}

    @property
    def special(self) -> dict[str, str]:
        return {role: str(token) for role, token in self._roles.items() if token}

    def use_defaults(self, defaults: Mapping[str, str]) -> None:
        roles = {**defaults, **self._roles}
        self._roles = {role: roles[role] for role in (*_ROLES, *roles) if role in roles}

    def take_from(self, model: SentencePiece, *, user_defined: bool) -> None:
        """Its control tokens are matched whole, and with `user_defined` those too."""
        self._additional = [
            AddedToken(piece.text, normalized=False, special=piece.type == TokenType.CONTROL)
            for piece in model.pieces
            if piece.type == TokenType.CONTROL or (user_defined and piece.type == TokenType.USER_DEFINED)
        ]

    def match_unnormalized(self) -> None:
        for number, token in self.by_id.items():
            self.by_id[number] = _added_token(token.__getstate__() | {"normalized": False})

    def add_to(self, backend: Tokenizer, class_name: str) -> None:
        """Those that the vocabulary lacks take the next free ids, in this order."""
        tokens = [token for _, token in sorted(self.by_id.items())]
        known = {token.content for token in [*backend.get_added_tokens_decoder().values(), *tokens]}
        stated = [*self._roles.items(), *((None, token) for token in self._extra or self._additional)]
        for role, token in stated:
            if token and str(token) not in known:
                lstrip = (class_name, role) == ("MPNet", "mask_token")
                tokens.append(
                    AddedToken(token, special=True, lstrip=lstrip) if isinstance(token, str) else token
                )
        with_roles = set(self.special.values())
        for token in tokens:
            token.special = token.special or token.content in with_roles
        if class_name == "Qwen2":  # It resets the options of every special token.
            tokens += [AddedToken(str(token), special=True) for _, token in stated if token]
        backend.add_tokens(tokens)


def _read_roles(config: dict[str, Any], older: dict[str, Any], extras: list[Any]) -> dict[str, Token]:
    """The older file outranks the config, except in a model's own roles, such as `image_token`."""
    stated = {key: value for key, value in (config | older).items() if key.endswith("_token")}
    own = {key: config[key] for key in stated if key not in _ROLES and isinstance(config.get(key), str)}
    for extra in extras:
        own |= extra if isinstance(extra, dict) else {}
    roles = {key: value for key, value in stated.items() if key in older or key not in own} | own
    return {key: _special(value) for key, value in roles.items() if isinstance(value, str | dict | None)}


def _added_token(fields: Mapping[str, Any]) -> AddedToken:
    return AddedToken(fields["content"], **{name: fields[name] for name in _OPTIONS if name in fields})


def _special(stated: str | Mapping[str, Any] | None) -> Token:
    return _added_token({"special": True, **stated}) if isinstance(stated, Mapping) else stated
