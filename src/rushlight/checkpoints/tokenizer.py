"""A model's tokenizer and chat template, from a checkpoint or a GGUF file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import tokenizers

from rushlight.checkpoints.auto_tokenizer import AutoTokenizer
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.template import ChatTemplate, Messages, Tools, Variables
from rushlight.core.errors import InputError


@dataclass(eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    template: ChatTemplate | None
    end_id: int | None
    """The id of its `eos_token`."""
    clean_up: Callable[[str], str] = str
    """What is done to decoded text."""
    forbidden: Collection[str] = ()
    """The control tokens, if the model asks that a message not be able to write them."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError as error:
            raise InputError("the text is not valid Unicode: it holds a lone surrogate") from error
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {error}") from error

    def encode_chat(
        self, messages: Messages, variables: Variables | None = None, tools: Tools | None = None
    ) -> list[int]:
        if self.template is None:
            raise InputError(
                "this model has no chat template; give it a plain prompt, or use an instruct model"
            )
        text = self.template.render(messages, variables, tools)
        given = repr((messages, variables, tools)) if self.forbidden else ""
        if found := [token for token in self.forbidden if token in given]:
            raise InputError(
                f"the messages hold the control token {found[0]!r}, and the model sets "
                "sanitize_control_tokens; take the token out"
            )
        # The template writes the BOS token itself, if the model has one.
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.clean_up(self.backend.decode(ids, skip_special_tokens=True))

    def special_ids(self, texts: Sequence[str]) -> frozenset[int]:
        """The ids of those texts that are tokens which `decode` leaves out."""
        added = self.backend.get_added_tokens_decoder() if texts else {}
        return frozenset(i for i, token in added.items() if token.special and token.content in texts)


def read_tokenizer(repository: Repository) -> Tokenizer | None:
    """As Transformers' `AutoTokenizer` would make it. None if there is no vocabulary."""
    auto = AutoTokenizer(repository)
    if (backend := auto.backend) is None:
        return None
    template, end_id = auto.template(), backend.token_to_id(auto.tokens.special.get("eos_token", ""))
    return Tokenizer(backend, template, end_id, auto.clean_up(backend), auto.forbidden(backend, template))
