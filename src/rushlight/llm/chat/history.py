"""Puts earlier tool calls and their results in the form that a model's template can render."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from rushlight.checkpoints.template import Message
from rushlight.llm.chat import dialects
from rushlight.llm.chat.dialects import Dialect


def for_template(
    messages: list[Message], tools: list[dict[str, Any]], dialect: Dialect, template: str
) -> tuple[list[Message], list[dict[str, Any]]]:
    messages = [{"content": "", **message} if "tool_calls" in message else message for message in messages]
    if (notation := dialect.notation) is None:
        return messages, tools
    if notation.between is None:
        messages = list(_one_call_a_turn(messages))
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message, notation) for message in messages]
    if dialect is dialects.HARMONY:
        # Its template needs descriptions, and refuses a call that comes with both thinking and words.
        tools = [tool | {"function": {"description": "", **tool["function"]}} for tool in tools]
        messages = [m | {"content": ""} if "tool_calls" in m and m.get("thinking") else m for m in messages]
    if dialect is dialects.PHI and tools:
        has_system = messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": "You can call these tools."}
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        messages = [{"tools": listed, **system}, *messages[has_system:]]
    return messages, tools


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each of several calls moves to a turn of its own, just before its result."""
    caller: Message = {}
    later: list[Message] = []
    for message in messages:
        made = message.get("tool_calls", [])
        if message["role"] == "tool" and later:
            answered = (call for call in later if call.get("id") == message.get("tool_call_id"))
            later.remove(call := next(answered, later[0]))
            yield caller | {"tool_calls": [call]}
            caller = {"role": "assistant", "content": ""}
        elif later:
            yield from (caller | {"tool_calls": [call]} for call in later)
            later = []
        if len(made) > 1:
            caller, later = message, list(made)
        else:
            yield message
    yield from (caller | {"tool_calls": [call]} for call in later)


def _with_calls_as_text(message: Message, notation: dialects.Notation) -> Message:
    if "tool_calls" not in message:
        return message
    made = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    content = message["content"]
    words = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return message | {"content": words + notation.write(made)}
