"""`rushlight profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import rushlight
from rushlight.cli import options
from rushlight.core.errors import InputError

_MODEL = "A .pte or a bundle; a Hugging Face name, a folder or a .gguf; or, for random weights, llama-3.2-1b."


def profile(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    inputs: Annotated[
        Path | None, typer.Argument(metavar="[INPUTS.npz]", help="By default, zeros at the largest shapes.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option("--trace", "-o", metavar="FILE.json", help="Write a trace for Perfetto.")
    ] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="The method to call.")] = "forward",
    tokens: Annotated[int, typer.Option(metavar="N", min=1, help="A checkpoint's tokens in the call.")] = 1,
    position: Annotated[int, typer.Option(metavar="N", min=0, help="A checkpoint's cached tokens.")] = 0,
    data: options.Data = None,
    weights: options.Weights = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Show the GPU time, bytes a second and FLOP a second of each kernel in one call."""
    from rushlight.cli import timings
    from rushlight.llm.source import is_language_model

    is_program = not is_language_model(model)
    if is_program and (weights, tokens, position) != (None, 1, 0):
        raise InputError("--weights, --tokens and --position are for a checkpoint; give a program INPUTS.npz")
    if not is_program and (inputs, method) != (None, "forward"):
        raise InputError("INPUTS.npz and --method are for a program; give a checkpoint --tokens")
    with rushlight.Device(adapter, profile=profile, library=library) as device:
        settings: dict[str, Any] = {
            "data": data,
            "device": device,
            "kv_cache": kv_cache,
            "precision": precision,
        }
        if is_program:
            timed = timings.of_program(rushlight.load(model, **settings), method, inputs)
        else:
            timed = timings.of_checkpoint(model, tokens, position, weights=weights, **settings)
        print(f"{model} on {device.name}", *timings.table(timed), sep="\n")
    if trace is not None:
        timings.write_trace(timed, trace)
