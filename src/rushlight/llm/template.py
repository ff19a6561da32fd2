"""Chat templates, rendered as Transformers renders them. They come from strangers, so in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from rushlight.core.errors import FormatError, InputError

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
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateError as error:
            raise FormatError(f"the model's chat template is not valid: {error}") from error


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
