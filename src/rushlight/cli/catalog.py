"""What `serve` and `batch` share: several models of any kind on one device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rushlight
from rushlight.cli.language import load_llm
from rushlight.core.errors import Error, InputError

if TYPE_CHECKING:
    from rushlight.server.catalog import Catalog

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL...", help="Language, embedding, reranking or speech models, by name or path."
    ),
]
SplitReasoning = Annotated[
    bool, typer.Option("--split-reasoning", help="Always put a chat's thinking in reasoning_content.")
]

_CLASSES = {"embedder": "Embedder", "reranker": "Reranker", "transcriber": "Transcriber"}


def require_server_libraries() -> None:
    if not all(map(find_spec, ("prometheus_client", "pydantic", "python_multipart", "starlette", "uvicorn"))):
        raise Error("the server's libraries are not installed; install Rushlight with its [serve] extra")


def names_of(models: Sequence[str]) -> dict[str, str]:
    """The models by the names that clients see. Those have no need to know where a model lies."""
    named = {Path(model).resolve().name if Path(model).exists() else model: model for model in models}
    if len(named) < len(models):
        raise InputError("two of the models have the same name; rename a file or a folder, or leave one out")
    return named


@contextmanager
def open_catalog(given: Mapping[str, Any], adapter: str | int | None) -> Iterator[Catalog]:
    """`given` holds the command's parsed options."""
    from rushlight.server.catalog import Catalog
    from rushlight.tasks.kinds import model_kind

    named = names_of(given["model"])
    if given["revision"] and len(named) > 1:
        raise InputError("--revision belongs to one model; leave it out, or give one model")
    with rushlight.Device(adapter, profile=given["profile"], library=given["library"]) as device:
        kinds = {name: model_kind(model, given["revision"]) for name, model in named.items()}
        languages = [name for name in named if kinds[name] == "language"]
        _check_options(given, len(languages))
        # Beside a language model, `--weights int4` is meant for that alone.
        shared = {name: given[name] for name in ("weights", "precision") if not languages}
        loaded = {
            name: getattr(rushlight, _CLASSES[kind])(
                named[name], revision=given["revision"], device=device, **shared
            )
            for name, kind in kinds.items()
            if kind != "language"
        }
        # These come last, since their default context shrinks to the memory that is left.
        loaded |= {name: load_llm(named[name], device, given, long_context=True) for name in languages}
        yield Catalog({name: loaded[name] for name in named}, device, given["split_reasoning"])


def _check_options(given: Mapping[str, Any], languages: int) -> None:
    for option in ("data", "tokenizer", "lora"):
        if given[option] and languages != 1:
            raise InputError(f"--{option} belongs to one language model, and there are {languages}")
    for option in ("context", "parallel"):
        if given[option] and not languages:
            raise InputError(f"--{option} is for language models, and none was given; leave it out")
