"""Memory stays flat over time, and a load's cost grows with the model and no faster."""

import cProfile
import gc
import pstats
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import rushlight
from tests.support import programs
from tests.support.fuzzing import around, plan
from tests.support.pte_writer import Delegate

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="It reads the resident size from /proc.")


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) << 10


def growth(action, count):
    """Resident bytes gained in `count` turns, once allocators and caches have warmed up."""
    for turn in range(count // 5):
        action(turn)
    before = resident_bytes()
    for turn in range(count):
        action(turn)
    return resident_bytes() - before


def test_a_warm_call_creates_nothing(device):
    with rushlight.load(programs.layer(), device=device) as program:
        program(programs.rows(1))
        before = device.stats
        for count in (6, 1, 0, 3):
            program(programs.rows(count))
        after = device.stats
    assert (after.buffers_created, after.pipelines_created) == (
        before.buffers_created,
        before.pipelines_created,
    )


@needs_proc
@pytest.mark.slow
def test_ten_thousand_calls():
    inputs = [programs.rows(count + 1) for count in range(programs.MOST_ROWS)]
    with rushlight.Device() as device:
        program = rushlight.load(programs.layer(), device=device)
        first, live = program(inputs[-1]), device.stats.live_bytes
        assert growth(lambda turn: program(inputs[turn % len(inputs)]), 10_000) < 1 << 20
        assert device.stats.live_bytes == live
        assert program(inputs[-1]).tobytes() == first.tobytes()


@needs_proc
@pytest.mark.slow
def test_a_hundred_loads():
    graph, x = Delegate(), np.ones((1, 512), np.float32)
    weight = graph.constant(np.ones((512, 512), np.float32))
    graph.returns(graph.call("aten.linear.default", graph.input(x.shape), weight, None, shape=x.shape))
    data = around(graph.blob())

    def load_and_close(_):
        with rushlight.load(data, device=device) as program:
            assert (program(x) == 512).all()
        assert device.stats.live_bytes == 0

    with rushlight.Device() as device:
        assert growth(load_and_close, 100) < 8 << 20  # A leak of the weight would be 100 MiB.


def residual_network(blocks):
    graph, shape = Delegate(), (4, 8)
    x = graph.input(shape)
    for block in range(blocks):
        gain, weight = (graph.constant(np.full(size, block, np.float32)) for size in (8, (8, 8)))
        y = graph.call("et_vk.rms_norm.default", x, gain, 1e-5, shape=shape)
        y = graph.call("aten.linear.default", y, weight, None, shape=shape)
        x = graph.call("aten.add.Tensor", x, graph.call("aten.relu.default", y, shape=shape), 1, shape=shape)
    return around(graph.returns(x).blob())


@pytest.mark.slow
def test_ten_times_the_ops_cost_ten_times_as_much(monkeypatch):
    """Work is counted in function calls, which a busy machine does not disturb."""
    monkeypatch.setenv("RUSHLIGHT_PLANNING_SECONDS", "inf")  # Profiling slows the work severalfold.

    def cost(blocks):
        data, profiler = residual_network(blocks), cProfile.Profile()
        gc.collect()
        tracemalloc.start()
        try:
            profiler.runcall(plan, data)
            return np.array([pstats.Stats(profiler).total_calls, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    plan(residual_network(2))
    assert (cost(200) / cost(20) < 12).all()
