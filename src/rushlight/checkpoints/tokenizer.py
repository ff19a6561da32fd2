"""A model's tokenizer and chat template, from a checkpoint or a GGUF file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import tokenizers

from rushlight.checkpoints.auto_tokenizer import AutoTokenizer
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.template import ChatTemplate, Messages, Tools, Variables
from rushlight.core.errors import InputError, PromptTooLongError

_PIECE = 1 << 14
"""The characters that are tokenised at a time while a long text is measured."""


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
    stop_ids: frozenset[int] = frozenset()
    """Those that a GGUF file's vocabulary implies. A checkpoint lists its own in another file."""

    def encode(self, text: str, *, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """A text that is far too long for `context` tokens is refused before most of it has been read."""
        if context is not None and len(text) > max(context, _PIECE):
            self._measure(text, context)
        try:
            # Unlike `encode`, it lets other threads run meanwhile.
            return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except TypeError as error:
            raise InputError("the text is not valid Unicode: it holds a lone surrogate") from error
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {error}") from error

    def encode_chat(
        self,
        messages: Messages,
        variables: Variables | None = None,
        tools: Tools | None = None,
        *,
        context: int | None = None,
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
        return self.encode(text, add_special_tokens=False, context=context)

    def decode(self, ids: Sequence[int]) -> str:
        return self.clean_up(self.backend.decode(ids, skip_special_tokens=True))

    def special_ids(self, texts: Sequence[str]) -> frozenset[int]:
        """The ids of those texts that are tokens which `decode` leaves out."""
        added = self.backend.get_added_tokens_decoder() if texts else {}
        return frozenset(i for i, token in added.items() if token.special and token.content in texts)

    def _measure(self, text: str, context: int) -> None:
        """Tokenising takes hundreds of bytes for each token, so a long text is counted in pieces."""
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode(text[start : start + _PIECE], add_special_tokens=False))
            if count > 2 * context:  # A cut may split a token, so the count is a little high.
                raise PromptTooLongError(
                    f"the prompt is too long: its {len(text)} characters make far more tokens than the "
                    f"context of {context}; shorten it, or load the model with a longer context"
                )


def read_tokenizer(repository: Repository) -> Tokenizer | None:
    """As Transformers' `AutoTokenizer` would make it. None if there is no vocabulary."""
    auto = AutoTokenizer(repository)
    if (backend := auto.backend) is None:
        return None
    template, end_id = auto.template(), backend.token_to_id(auto.tokens.special.get("eos_token", ""))
    if template:
        template.response_template = repository.settings("tokenizer_config.json").get("response_template")
    return Tokenizer(backend, template, end_id, auto.clean_up(backend), auto.forbidden(backend, template))
