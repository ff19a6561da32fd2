"""`rushlight chat`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.language import effort_of, generation_options, open_llm, opening, print_reply
from rushlight.cli.streams import standard_input
from rushlight.core.errors import InputError, PromptTooLongError

if TYPE_CHECKING:
    from rushlight.llm.defaults import ChatOptions
    from rushlight.llm.stream import Stream

Message = dict[str, str]

_COMMANDS = {
    "/clear": "Start again",
    "/think": "Let the model think before it answers",
    "/no-think": "Have it answer at once",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = {
    "Enter": "Send. Pasted lines are one message",
    "Alt-Enter": "Start a new line, as \\ and Enter do",
    "Up, Down": "Recall earlier messages",
    "Ctrl-C": "Stop a reply, or drop what you have typed",
}
_HELP = "".join(f"  {name:<11}{meaning}\n" for name, meaning in (_COMMANDS | _KEYS).items())


def chat(
    command: typer.Context,
    model: options.LlmName,
    system: options.System = None,
    think: options.Think = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    data: options.Data = None,
    tokenizer: options.Tokenizer = None,
    weights: options.Weights = None,
    context: options.Context = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Talk with a language model in the terminal."""
    settings = generation_options(command.params)
    with open_llm(command.params, long_context=True) as llm:
        if not llm.has_chat_template:
            raise InputError(
                f"{model} has no chat template; use an instruction-tuned model or its --tokenizer, "
                "or `rushlight generate`"
            )
        is_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        conversation = _Conversation(llm, opening(system), settings)
        with standard_input():
            if is_terminal:
                from rushlight.cli.terminal import show_reply, typed_messages

                print("Type /help for the keys and commands.\n", file=sys.stderr)
                conversation.hold(typed_messages(_COMMANDS), show_reply)
            else:
                conversation.hold(_lines(), partial(print_reply, llm))


@dataclass
class _Conversation:
    llm: rushlight.LLM
    opening: list[Message]
    settings: ChatOptions
    turns: list[Message] = field(default_factory=list)
    """The user's and the assistant's, in pairs."""

    def hold(self, typed: Iterable[str], show: Callable[[Stream], None]) -> None:
        for text in filter(None, map(str.strip, typed)):
            if text == "/exit":
                return
            if text == "/clear":
                self.turns = []
            elif text == "/help":
                print(_HELP)
            elif text in ("/think", "/no-think"):
                self.settings["reasoning_effort"] = effort_of(text == "/think")
            elif re.fullmatch("/[a-z-]+", text):
                _notify(f"there is no command {text}; type /help")
            else:
                try:
                    self._answer({"role": "user", "content": text}, show)
                except InputError as error:
                    _notify(str(error))

    def _answer(self, question: Message, show: Callable[[Stream], None]) -> None:
        """A reply that is stopped is kept as far as it got."""
        with closing(self._start(question)) as stream, suppress(KeyboardInterrupt):
            show(stream)
        reply = stream.completion
        if reply.content:  # Some templates refuse an empty one.
            self.turns += [question, {"role": "assistant", "content": reply.content}]
        if reply.prompt_tokens + len(reply.tokens) > self.llm.context:
            _notify(
                f"the reply filled the context of {self.llm.context:,} tokens and was cut; raise --context"
            )

    def _start(self, question: Message) -> Stream:
        """If a reply would have little room, old turns go until half is free, so that it seldom happens."""
        context = self.llm.context
        longest = context - min(context // 4, self.settings.get("max_tokens") or context)
        for dropped in range(0, len(self.turns), 2):
            with suppress(PromptTooLongError):
                stream = self.llm.stream([*self.opening, *self.turns[dropped:], question], **self.settings)
                if stream.completion.prompt_tokens <= (context // 2 if dropped else longest):
                    break
        else:
            stream, dropped = self.llm.stream([*self.opening, question], **self.settings), len(self.turns)
        if dropped:
            del self.turns[:dropped]
            _notify(f"the context is nearly full, so the oldest {dropped} messages were dropped")
        return stream


def _notify(notice: str) -> None:
    print(f"rushlight: {notice}", file=sys.stderr)


def _lines() -> Iterator[str]:
    """From a pipe or a file, each line is a message, unless it ends with a backslash."""
    text = ""
    for line in sys.stdin:
        if line.endswith("\\\n"):
            text += line[:-2] + "\n"
        else:
            yield text + line
            text = ""
    yield text
