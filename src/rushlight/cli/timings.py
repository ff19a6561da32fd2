"""What `rushlight profile` measures, as a table and as a trace."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

import rushlight
from rushlight.cli.arrays import read_arrays
from rushlight.core.disk import replacing
from rushlight.core.errors import InputError
from rushlight.llm.bench import generate, open_engine, random_prompt
from rushlight.runtime.results import Pending
from rushlight.runtime.timing import Timing, time_call


def of_program(program: rushlight.Program, method: str, inputs: Path | None) -> list[Timing]:
    loaded, ports = program.load_method(method), program._executable.plan.methods[method].inputs
    loaded.execute(read_arrays(inputs) if inputs else [np.zeros(p.largest, p.dtype.numpy) for p in ports])
    return time_call(cast("Pending", loaded._latest))


def of_checkpoint(model: str, tokens: int, position: int, **settings: Any) -> list[Timing]:
    """One greedy step on `tokens` tokens, after `position` cached ones."""
    engine = open_engine(model, context=position + tokens, **settings)
    if tokens > engine.layout.chunk:
        raise InputError(f"one call takes at most {engine.layout.chunk} tokens; lower --tokens")
    prompt = random_prompt(engine, position + tokens)
    if position:
        generate(engine, [prompt[:position]], 1)
    generate(engine, [prompt], 1)
    return time_call(cast("Pending", engine.latest))


def table(timings: Sequence[Timing]) -> Iterator[str]:
    """A row for each shader, slowest first. One kernel has a shader for each shape."""
    shaders: defaultdict[tuple[int, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        shaders[timing.shader, timing.kernel].append(timing)
    total = sum(timing.seconds for timing in timings)
    yield f"{'kernel':30} shader  calls        ms  share   us/call     GB/s   GFLOP/s"
    for (shader, kernel), calls in sorted(shaders.items(), key=lambda item: -sum(t.seconds for t in item[1])):
        seconds = max(sum(t.seconds for t in calls), 1e-9)
        traffic, flops = sum(t.traffic for t in calls), sum(t.flops for t in calls)
        yield (
            f"{kernel:30}{shader:7}{len(calls):7}{seconds * 1e3:10.3f}{seconds / max(total, 1e-9):7.0%}"
            f"{seconds / len(calls) * 1e6:10.1f}{traffic / seconds / 1e9:9.1f}{flops / seconds / 1e9:10.1f}"
        )
    yield f"{'total':37}{len(timings):7}{total * 1e3:10.3f}"


def write_trace(timings: Sequence[Timing], path: Path) -> None:
    """Chrome's trace-event format, with the dispatches laid end to end."""
    events, start = [], 0.0
    for timing in timings:
        duration = timing.seconds * 1e6
        details = {"shader": timing.shader, "flops": timing.flops, "bytes": timing.traffic}
        where = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration}
        events.append({"name": timing.kernel, "cat": timing.route, **where, "args": details})
        start += duration
    with replacing(path) as stream:
        stream.write(json.dumps({"traceEvents": events}).encode())
