"""`rushlight bundle`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.language import loading_options


def bundle(
    command: typer.Context,
    model: options.LlmName,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder, or an earlier bundle."),
    ],
    data: options.Data = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    weights: options.Weights = None,
    context: options.Context = None,
    max_seq_length: options.MaxSeqLength = None,
    tokenizer: options.Tokenizer = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
) -> None:
    """Write a folder that runs a model in a browser.

    An LLM gets a chat page (a .pte needs --tokenizer), an embedder a search page, and Whisper a page that
    transcribes. The last two have f16 weights by default.
    """
    from rushlight.api.bundle import bundle_plans
    from rushlight.api.load import read_model
    from rushlight.llm.bundle import bundle_llm
    from rushlight.llm.source import is_language_model, read_source
    from rushlight.tasks.bundle import bundle_embedder, bundle_transcriber
    from rushlight.tasks.kinds import model_kind

    kind = model_kind(model, revision) if is_language_model(model) else "language"
    if kind == "reranker":
        raise rushlight.Error("a reranker has no page; bundle an embedder to search in a browser")
    if kind != "language" and (data or lora or context or tokenizer or kv_cache != "f16"):
        raise rushlight.Error("--data, --lora, --context, --tokenizer and --kv-cache are for language models")
    if kind != "embedder" and max_seq_length is not None:
        raise rushlight.Error("--max-seq-length is for an embedder; a language model has --context")
    if kind == "embedder":
        bundle_embedder(
            model,
            output,
            revision=revision,
            weights=weights,
            precision=precision,
            max_seq_length=max_seq_length,
        )
    elif kind == "transcriber":
        bundle_transcriber(model, output, revision=revision, weights=weights, precision=precision)
    elif tokenizer is None and not is_language_model(model):
        if any(option is not None for option in (context, revision, lora)):
            raise rushlight.Error(
                "--context, --revision and --lora are for a chat page, which needs --tokenizer for a .pte"
            )
        bundle_plans(read_model(model, data, kv_cache, precision, weights).compile, output)
    else:
        bundle_llm(read_source(model, **loading_options(command.params)), output)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:,.1f} MB to {output}. Copy it to any static host, or try it here with:")
    print(f"  python -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(output))}")
