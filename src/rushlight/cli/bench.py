"""`rushlight bench`."""

from __future__ import annotations

from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.language import loading_options
from rushlight.core.errors import InputError

_MODEL = (
    f"{options.LLM_NAMES}; or, for random weights, llama-3.2-1b, llama-3.1-8b, qwen3-0.6b, qwen3-30b-a3b, "
    "qwen3.5-9b, gemma-4-e4b or gpt-oss-20b."
)


def bench(
    command: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)] = "llama-3.2-1b",
    prefill: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, help="A prompt's length. Repeatable.")
    ] = None,
    decode: Annotated[
        list[int] | None, typer.Option(metavar="N", min=0, help="Tokens cached before decoding. Repeatable.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="Tokens to decode in a run.")] = None,
    repeats: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs to take the median of.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample, instead of choosing greedily.")
    ] = None,
    data: options.Data = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=256, help="Sequences to decode together.")
    ] = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    weights: options.Weights = None,
    context: options.Context = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Measure a language model's prefill and decode rates by the wall clock."""
    from rushlight.api.device import gpu_of
    from rushlight.llm import bench as measure
    from rushlight.llm.sampling import GREEDY, Sampling
    from rushlight.llm.source import has_random_weights, is_pte

    sampling = GREEDY if top_p is None else Sampling(temperature=1.0, top_p=top_p)
    with rushlight.Device(adapter, profile=profile, library=library) as device:
        usual = measure.SOFTWARE_WORKLOAD if gpu_of(device).adapter.is_software else measure.GPU_WORKLOAD
        sequences = parallel or 1
        if context is None and (prefill or decode) and not is_pte(model):
            longest = (sequences * (depth + (tokens or usual.tokens)) for depth in decode or [])
            context = max([*(prefill or []), *longest])
        settings = loading_options(command.params) | {"context": context, "parallel": parallel}
        engine = measure.open_engine(model, device=device, **settings)
        if sequences > engine.layout.lanes:
            raise InputError("a .pte runs one sequence at a time; leave --parallel out")
        usual = usual.within(engine.layout.context // sequences)
        tokens, repeats = tokens or usual.tokens, repeats or usual.repeats
        if not (prefill or decode):
            prefill, decode = list(usual.lengths), list(usual.depths)
        note = " (random weights)" if has_random_weights(model) else ""
        print(f"{model}{note} on {device.name}, median of {repeats}")
        for length in prefill or ():
            _report(f"prefill of {length}", measure.prefill_rate(engine, length, repeats=repeats))
        for depth in decode or ():
            rate = measure.decode_rate(
                engine, depth, tokens=tokens, sequences=sequences, sampling=sampling, repeats=repeats
            )
            _report(f"decode at {depth}", rate)


def _report(what: str, rate: float) -> None:
    print(f"{what:18}{rate:12,.1f} tokens/s", flush=True)
