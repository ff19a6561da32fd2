"""Chat templates, rendered as Transformers renders them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rushlight.core.errors import InputError

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.special_tokens = special_tokens

    def render(self, messages: Messages, variables: Variables | None) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        _check_messages(messages)
        fixed = {"messages": messages, "add_generation_prompt": True}
        if not isinstance(variables, Mapping | None) or fixed.keys() & (variables or {}):
            raise InputError(
                'chat_template_kwargs must be a dict such as {"enable_thinking": False}, '
                f"without {' or '.join(fixed)}"
            )
        usual, template = {"tools": None, "documents": None, **self.special_tokens}, self._compiled
        try:
            return template.render({**usual, **(variables or {}), **fixed})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the model's chat template refused these messages: {error}") from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        from rushlight.checkpoints.sandbox import compile_template  # A plain prompt need not wait for Jinja.

        return compile_template(self.source)


def _check_messages(messages: object) -> None:
    example = '{"role": "user", "content": "Hi"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message such as {example}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in ("role", "content")
        ):
            raise InputError(
                f"message {number} must have a role and a content that are strings, as in {example}"
            )
