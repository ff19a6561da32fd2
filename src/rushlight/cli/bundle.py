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
    tokenizer: options.Tokenizer = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
) -> None:
    """Write a folder that runs a model in a browser. LLMs get a chat page (a .pte needs --tokenizer)."""
    from rushlight.api.bundle import bundle_plans
    from rushlight.api.load import read_model
    from rushlight.llm.bundle import bundle_llm
    from rushlight.llm.source import is_language_model, read_source

    if tokenizer is None and not is_language_model(model):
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
