"""One turn of the assistant's: its prompt, the grammar that it must follow, and how to read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rushlight.checkpoints.template import conversation
from rushlight.core.errors import FormatError
from rushlight.llm.chat import dialects
from rushlight.llm.chat.history import for_template
from rushlight.llm.chat.lark import ANY_TEXT, Lark, either
from rushlight.llm.chat.parser import Layout, TokenParser
from rushlight.llm.chat.response_template import ResponseTemplate
from rushlight.llm.chat.tools import Toolbox, read_tools
from rushlight.llm.limits import OptionError

if TYPE_CHECKING:
    from rushlight.checkpoints.template import Messages, Variables
    from rushlight.checkpoints.tokenizer import Tokenizer
    from rushlight.llm.formats import Format

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}
# What a template writes of a reply lies within the prompt's last so many tokens.
_TAIL = 64


class Chat:
    """What is known of how one model converses."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._context = context
        self._fault: FormatError | None = None
        self.tokenizer = tokenizer
        self.template = "".join(tokenizer.template.sources) if tokenizer.template else ""
        self.dialect = dialects.dialect_of(self.template)

    @cached_property
    def markers(self) -> dict[int, str]:
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    @cached_property
    def response_template(self) -> ResponseTemplate | None:
        given = self.tokenizer.template and self.tokenizer.template.response_template
        try:
            return ResponseTemplate(given) if given else None
        except FormatError as error:  # Only tools depend on it enough to be refused.
            self._fault = error
            return None

    def spelled(self, tokens: list[int]) -> str:
        return str(self.tokenizer.backend.decode(tokens, skip_special_tokens=False))

    def turn(
        self,
        messages: Messages,
        variables: Variables | None,
        options: Mapping[str, Any],
        answer: Format | None,
    ) -> Turn:
        toolbox = read_tools(*map(options.get, ("tools", "tool_choice", "parallel_tool_calls")))
        if (effort := options.get("reasoning_effort")) is not None:
            variables = self._with_effort(variables, effort)
        declared = [tool.declaration for tool in toolbox.offered.values()]
        history, declared = for_template(conversation(messages), declared, self.dialect, self.template)
        prompt = self.tokenizer.encode_chat(history, variables, declared or None, context=self._context)
        if declared:
            self._check_tools(toolbox, prompt)
        opening, closing = self.dialect.thinking
        if effort == "none" and self.spelled(prompt[-_TAIL:]).rstrip().endswith(opening.strip()):
            # The template has no switch, and opens the thinking itself.
            prompt += self.tokenizer.encode(f"\n{closing}\n\n", add_special_tokens=False)
        return Turn(self, prompt, toolbox, answer, effort != "none" or self.dialect is dialects.HARMONY)

    def _with_effort(self, variables: Variables | None, effort: object) -> Variables | None:
        if not isinstance(effort, str) or effort not in EFFORTS:
            raise OptionError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}, not {effort!r:.40}")
        if not isinstance(variables, Mapping | None):
            return variables  # The template's own check refuses it.
        level = _HARMONY_EFFORTS.get(effort, effort) if self.dialect is dialects.HARMONY else effort
        return {"enable_thinking": effort != "none", "reasoning_effort": level, **(variables or {})}

    def _check_tools(self, toolbox: Toolbox, prompt: list[int]) -> None:
        remedy = "leave `tools` out, or use a model that was trained to call tools"
        text = self.spelled(prompt)
        if "tools" not in self.template or not all(name in text for name in toolbox.offered):
            raise OptionError("tools", f"cannot be used: this model's chat template has none; {remedy}")
        if self.response_template is None and self._fault:
            raise OptionError("tools", f"cannot be used: {self._fault}")
        if self.dialect.notation is None and self.response_template is None:
            raise OptionError("tools", f"cannot be used: this model's way to call them is unknown; {remedy}")


@dataclass(frozen=True)
class Turn:
    chat: Chat
    prompt: list[int]
    toolbox: Toolbox
    answer: Format | None
    may_think: bool

    @property
    def constraint(self) -> str | None:
        """The option that calls for a grammar, if one does."""
        if self.toolbox.needs_grammar:
            return "tools"
        return self.answer.option if self.answer else None

    def parser(self) -> TokenParser:
        chat, tools = self.chat, self.toolbox.offered
        # What a grammar lets the model write is in the dialect's own terms.
        if not self.constraint and chat.response_template:
            layout = chat.response_template.layout(self._tail, tools)
        else:
            begun = chat.dialect.thinking[0] if self._is_thinking else ""
            layout = Layout(chat.dialect.all_regions, begun=begun, tools=tools)
        return TokenParser(layout, chat.markers)

    def grammars(self, special_id: Callable[[str], int | None]) -> list[Mapping[str, Any]]:
        """The thinking is free, and the rules begin after it."""
        lark, dialect = Lark(special_id), self.chat.dialect
        opening, closing = dialect.thinking
        thinking = lark.until(closing) + ("" if dialect.before_answer else r" /[ \n]{1,4}/?")
        if not self._is_thinking:
            is_over = self._tail.rstrip().endswith(closing)
            may_begin = self.may_think and not is_over and opening.strip() in self.chat.template
            thinking = f"({lark.text(opening)} {thinking})?" if may_begin else ""
        try:
            source = lark.source(f"{thinking} {self._rules(lark)}")
        except RecursionError:
            raise OptionError("tools", "has too long a chain of $ref; flatten it") from None
        answer = [{"name": "answer", **self.answer.definition}] if self.answer else []
        return [{"lark_grammar": source}, *answer]

    def _rules(self, lark: Lark) -> str:
        dialect, toolbox = self.chat.dialect, self.toolbox
        words = f"{lark.text(dialect.before_answer)} {'@answer' if self.answer else ANY_TEXT}"
        if not toolbox.allowed:
            return words
        if (notation := dialect.notation) is None:
            raise OptionError(
                "tools",
                "cannot be enforced for this model, whose calls can only be read; "
                'use tool_choice="auto", without strict, parallel_tool_calls or a format',
            )
        call = lark.rule(
            either(
                f"{lark.text(notation.before_arguments % tool.name)} {notation.arguments(lark, tool)}"
                for tool in toolbox.allowed
            )
            + f" {lark.text(notation.after_arguments)}"
        )
        more = f"({lark.text(notation.between)} {call})*" if notation.between and toolbox.is_parallel else ""
        calls = f"{lark.text(notation.first)} {call} {more} {lark.text(notation.last)}"
        if toolbox.must_call:
            return f"{lark.text(notation.opening)} {calls}"
        if self.answer or dialect.before_answer:
            return either([words, f"{lark.text(notation.opening)} {calls}"])
        if not notation.opening:  # Only its first character tells a call from an answer.
            return either([r"/\s*[^{\s](?s:.*)/", calls])
        return either([words, f"{lark.until(notation.opening)} {calls}"])

    @cached_property
    def _tail(self) -> str:
        return self.chat.spelled(self.prompt[-_TAIL:])

    @property
    def _is_thinking(self) -> bool:
        """Whether the prompt has opened the thinking."""
        return self._tail.rstrip().endswith(self.chat.dialect.thinking[0].strip())
