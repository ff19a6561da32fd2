"""`rushlight embed`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.streams import standard_input
from rushlight.core.disk import replacing
from rushlight.core.errors import InputError


def embed(
    model: options.CheckpointName,
    texts: Annotated[
        Path,
        typer.Argument(
            metavar="TEXTS", help="A UTF-8 file with a text on each line, or - for standard input."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.npy", help="It gets a row of f32 for each line.")
    ],
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the model's prompts, such as query.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="What to put before each text.")] = None,
    truncate_dim: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the first N dimensions.")
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Give the vectors length 1, even if the model does not.")
    ] = False,
    max_seq_length: options.MaxSeqLength = None,
    revision: options.Revision = None,
    weights: options.FloatWeights = None,
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Turn each line of a file into a vector, with a sentence-transformers model."""
    import numpy as np

    lines = _read_lines(texts)
    # The output is opened first, so that a slip in its path does not cost the whole job.
    with replacing(output) as stream, rushlight.Device(adapter, profile=profile, library=library) as device:
        embedder = rushlight.Embedder(
            model,
            revision=revision,
            device=device,
            weights=weights,
            precision=precision,
            max_seq_length=max_seq_length,
        )
        vectors = embedder.embed(
            lines,
            prompt_name=prompt_name,
            prompt=prompt,
            truncate_dim=truncate_dim,
            normalize_embeddings=normalize,
        )
        np.save(stream, vectors)
    print(f"Wrote {len(vectors):,} vectors of {vectors.shape[1]:,} dimensions to {output}", file=sys.stderr)


def _read_lines(path: Path) -> list[str]:
    """An empty line is a text too, so that rows and lines keep the same numbers."""
    try:
        with standard_input() if str(path) == "-" else path.open(encoding="utf-8-sig") as stream:
            lines = [line.removesuffix("\n") for line in stream]
        if not any("\0" in line for line in lines):  # UTF-16 is full of these, and can be valid UTF-8 too.
            return lines
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        pass
    raise InputError(f"{path} is not UTF-8 text; save or convert it as UTF-8")
