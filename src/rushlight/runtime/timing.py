"""GPU time for each dispatch of a call, from timestamp queries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core.errors import DeviceError, UnsupportedError
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.commands import Launch
from rushlight.runtime.results import Pending

_MOST_PASSES = 2048  # A query set holds 4,096 timestamps.


@dataclass(frozen=True)
class Timing:
    kernel: str
    route: str
    shader: int
    seconds: float
    flops: int
    traffic: int


def time_call(call: Pending, repeats: int = 5) -> list[Timing]:
    """The median time of each dispatch of a program's latest call. Every repeat writes its state again.

    Each dispatch gets a compute pass of its own, so the sum is a little more than the call really takes.
    """
    executable, recording = call.executable, call.recording
    if call.method.flow:
        raise UnsupportedError("a method with control flow or sizes that depend on data cannot be profiled")
    if "timestamp-query" not in executable.gpu.handle.features:
        raise DeviceError(f"{executable.gpu.adapter.name} has no timestamp queries, which profiling needs")
    registers, dispatches = call.registers, [call.method.dispatches[i] for i, _ in recording.chosen]
    launches = [launch for submission in recording.submissions for launch in submission]
    with executable.in_use():
        runs = [_measure(executable.gpu, launches) for _ in range(repeats)]
    return [
        Timing(ran.kernel, ran.route, d.shader, float(seconds), registers[d.flops], registers[d.traffic])
        for ran, d, seconds in zip(call.run.dispatches, dispatches, np.median(runs, axis=0), strict=True)
    ]


def _measure(gpu: Gpu, launches: Sequence[Launch]) -> list[float]:
    device = gpu.handle
    tick = gpu.adapter.library.timestamp_period(device) * 1e-9
    seconds: list[float] = []
    for first in range(0, len(launches), _MOST_PASSES):
        batch = launches[first : first + _MOST_PASSES]
        queries = device.create_query_set(type="timestamp", count=2 * len(batch))
        stamps = device.create_buffer(size=16 * len(batch), usage="QUERY_RESOLVE|COPY_SRC")
        encoder = device.create_command_encoder()
        for i, (pipeline, bind_group, x, y) in enumerate(batch):
            ends = {"beginning_of_pass_write_index": 2 * i, "end_of_pass_write_index": 2 * i + 1}
            compute = encoder.begin_compute_pass(timestamp_writes={"query_set": queries, **ends})
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group)
            compute.dispatch_workgroups(x, y)
            compute.end()
        encoder.resolve_query_set(queries, 0, 2 * len(batch), stamps, 0)
        device.queue.submit([encoder.finish()])
        ticks = np.frombuffer(device.queue.read_buffer(stamps), np.int64)
        seconds += list(np.maximum(ticks[1::2] - ticks[0::2], 0) * tick)
        stamps.destroy()
        queries.destroy()
    return seconds
