"""`rushlight generate`."""

from __future__ import annotations

from typing import Annotated

import typer

from rushlight.cli import options
from rushlight.cli.language import generation_options, open_llm, opening, print_pieces, print_reply
from rushlight.cli.streams import standard_input
from rushlight.core.errors import InputError


def generate(
    command: typer.Context,
    model: options.LlmName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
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
    """Answer one prompt with a language model.

    A model with no chat template continues the prompt instead.
    """
    wants_chat = system is not None or think is not None
    if raw and wants_chat:
        raise InputError("--system and --think need the chat template; leave out --raw")
    text, settings = prompt, generation_options(command.params)
    if prompt == "-":
        with standard_input() as stream:
            text = stream.read()
    with open_llm(command.params) as llm:
        if wants_chat or (llm.has_chat_template and not raw):
            print_reply(llm, llm.stream([*opening(system), {"role": "user", "content": text}], **settings))
        else:
            print_pieces(llm.stream(text, **settings))
