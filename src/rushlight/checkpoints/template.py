"""Chat templates, rendered as Transformers renders them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from rushlight.core.errors import FormatError, InputError

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

_FIXED = ("messages", "add_generation_prompt")
_EXAMPLE = '{"role": "user", "content": "Hi"}'
# Clients use all three. Templates read the first, except gpt-oss's, which reads the second.
_REASONING = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_use: str | None = None) -> None:
        """`tool_use` is the source of another template, for when there are tools."""
        self.source = source
        self.special_tokens = special_tokens
        self._tool_use = tool_use
        self.response_template: object = None
        """How the model says that its replies are to be read."""

    @property
    def sources(self) -> list[str]:
        return [self.source, self._tool_use] if self._tool_use else [self.source]

    def render(
        self, messages: Messages, variables: Variables | None = None, tools: Tools | None = None
    ) -> str:
        """The conversation, up to where the assistant's next turn begins. `tools` are JSON schemas."""
        turns = conversation(messages)
        if not isinstance(variables, Mapping | None) or any(name in (variables or {}) for name in _FIXED):
            raise InputError(
                'chat_template_kwargs must be a dict such as {"enable_thinking": False}, '
                f"without {' or '.join(_FIXED)}"
            )
        usual = {"tools": _tools(tools), "documents": None, "add_generation_prompt": True}
        context = {**usual, **self.special_tokens, **(variables or {})}
        template = _compile((context["tools"] is not None and self._tool_use) or self.source)

        def render(conversation: list[Message]) -> str:
            try:
                return template(context, messages=conversation)
            except Exception as error:  # A template is a program, and can fail in any way.
                raise InputError(f"the model's chat template refused these messages: {error}") from error

        if not _reads_parts(render, turns):
            turns = _with_parts(turns, lambda parts: "\n".join(part["text"] for part in parts))
        return render(turns)


def conversation(messages: object) -> list[Message]:
    """A checked copy, in the form that templates expect."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message such as {_EXAMPLE}")
    return [_message(number, message) for number, message in enumerate(_plain(messages, "messages"))]


def _message(number: int, given: object) -> Message:
    """Templates test whether a field is there, so one that is None is left out."""
    message = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    role = message.get("role")
    content = message.get("content", "" if role == "assistant" else None)
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise InputError(
            f"message {number} must have a role and a content, which is a string or a list of text parts, "
            f"as in {_EXAMPLE}"
        )
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise InputError(f"message {number} holds a part of type {kind[:40]!r}, and only text is read")
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InputError(f'each part of message {number} must be like {{"type": "text", "text": "Hi"}}')
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _call(number, call) for call in (calls if isinstance(calls, list) else [None])
        ]
    if reasoning := [message[field] for field in _REASONING if field in message]:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _call(number: int, given: Any) -> dict[str, Any]:
    """OpenAI's clients give the arguments as JSON, and our own calls have no `function` around them."""
    try:
        call = given if "function" in given else {"id": given.get("id", ""), "function": given}
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (TypeError, AttributeError, LookupError, ValueError, RecursionError):
        name = arguments = None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise InputError(
            f"each tool call of message {number} must have a function with a name, and arguments that are "
            "a JSON object"
        )
    function = {"name": name, "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _tools(given: object) -> list[dict[str, Any]] | None:
    tools = _plain(given, "tools")
    if tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return tools
    raise InputError(
        'tools must be a list of JSON schemas, each like {"type": "function", "function": {...}}'
    )


def _plain(value: object, name: str) -> Any:
    """A copy in JSON's types. A stranger's template could call the methods of any other object."""

    def fields(item: Any) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        if dataclasses.is_dataclass(item):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if hasattr(item, "model_dump"):  # The messages that OpenAI's client returns are Pydantic's.
            return item.model_dump()
        return item.tolist() if getattr(item, "ndim", None) == 0 else f"<{type(item).__name__}>"

    try:
        return json.loads(json.dumps(value, default=fields))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be made of dicts, lists, strings and numbers: {error}") from error


def _reads_parts(render: Callable[[list[Message]], str], conversation: list[Message]) -> bool:
    """A template for strings may fail on a list, print it as Python does, or drop it. So try marked parts."""
    marks: list[str] = []

    def mark(_: object) -> list[dict[str, str]]:
        marks.append(f"part\n{len(marks)}.")  # A printed list would have the line break escaped.
        return [{"type": "text", "text": marks[-1]}]

    marked = _with_parts(conversation, mark)
    try:
        text = render(marked) if marks else ""
    except InputError:
        return False
    return all(mark in text for mark in marks)


def _with_parts(conversation: list[Message], change: Callable[[Any], object]) -> list[Message]:
    return [
        m | {"content": change(m["content"])} if isinstance(m.get("content"), list) else m
        for m in conversation
    ]


@lru_cache(maxsize=16)
def _compile(source: str) -> Callable[..., str]:
    """Jinja as Transformers sets it up. Templates come from strangers, so they run in its sandbox."""
    # A plain prompt need not wait for these imports.
    from jinja2 import TemplateError, ext, nodes, parser, sandbox, utils

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Namespace(utils.Namespace):
        """Filters call attributes such as `__html__` outside the sandbox, so a template may not set one."""

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
                raise AttributeError(name)
            return super().__getattribute__(name)

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"namespace": Namespace, "raise_exception": refuse, "strftime_now": _now}
    try:
        return environment.from_string(source).render
    except Exception as error:  # Python's own compiler refuses a template that nests too deep.
        raise FormatError(f"the model's chat template is not valid: {error}") from error


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
