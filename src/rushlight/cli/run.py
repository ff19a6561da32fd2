"""`rushlight run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.streams import is_standard_output


def run(
    model: options.ProgramPath,
    inputs: Annotated[
        Path | None,
        typer.Argument(metavar="INPUTS", help="An .npz of the inputs in the order saved, or one .npy."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .npz to write, with arr_0, arr_1 and so on."),
    ] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="The method to call.")] = "forward",
    data: options.Data = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    weights: options.ProgramWeights = None,
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Run a program once, and save or print its outputs."""
    from rushlight.cli.arrays import read_arrays, write_arrays

    arrays = read_arrays(inputs) if inputs else []
    with rushlight.Device(adapter, profile=profile, library=library) as device:
        program = rushlight.load(
            model, data=data, device=device, kv_cache=kv_cache, precision=precision, weights=weights
        )
        results = program.load_method(method).execute(arrays)
    if output:
        is_piped = is_standard_output(output)
        write_arrays(output, results)
        if is_piped:  # A summary would become part of the file.
            return
    for position, result in enumerate(results):
        if not hasattr(result, "shape"):
            print(f"output {position}: {result!r}")
            continue
        print(f"output {position}: {result.dtype}{list(result.shape)}")
        if not output:
            print(result)
