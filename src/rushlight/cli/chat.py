"""`rushlight chat`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.language import generation_options, open_llm, opening, print_pieces
from rushlight.cli.streams import standard_input
from rushlight.core.errors import InputError

if TYPE_CHECKING:
    from rushlight.llm.defaults import Options

_HINT = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on."


def chat(
    command: typer.Context,
    model: options.LlmName,
    system: options.System = None,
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
    with open_llm(command.params) as llm:
        if not llm.has_chat_template:
            raise InputError(
                f"{model} has no chat template; use an instruction-tuned model or its --tokenizer, "
                "or `rushlight generate`"
            )
        messages = opening(system)
        with standard_input():
            for text in _typed():
                messages = opening(system) if text == "/clear" else _converse(llm, messages, text, settings)


def _converse(
    llm: rushlight.LLM, messages: list[dict[str, str]], text: str, settings: Options
) -> list[dict[str, str]]:
    """The conversation after one more turn. A reply that is stopped is kept as far as it got."""
    asked, reply = [*messages, {"role": "user", "content": text}], ""
    try:
        with suppress(KeyboardInterrupt), closing(llm.stream(asked, **settings)) as stream:
            try:
                print_pieces(stream)
            finally:
                reply = stream.completion.text
    except InputError as error:
        print(f"rushlight: {error}. Type /clear to start again.", file=sys.stderr)
        return messages
    return [*asked, {"role": "assistant", "content": reply}]


def _typed() -> Iterator[str]:
    """The user's messages, until they leave."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):  # Importing it gives `input` line editing, which Windows has anyway.
            import readline  # noqa: F401
        print(_HINT, file=sys.stderr)
    while True:
        try:
            text = input("> " * is_terminal)
            while text.endswith("\\"):
                text = text[:-1] + "\n" + input(". " * is_terminal)
        except EOFError:
            print(end="\n" * is_terminal)
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print()
            continue
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text.strip()
