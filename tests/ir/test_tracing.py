"""Axes that must be equal become one symbol, in few traces however many there are."""

import pytest

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError

COUNT = 50


def traced(finish):
    """Sums COUNT inputs that each have axes of their own, and gives `finish` that sum."""
    traces = []

    def build(trace):
        traces.append(trace)
        xs = [vector(trace, f"x{i}") for i in range(COUNT)]
        return trace.finish([finish(trace, sum(xs[1:], xs[0]))])

    return ir.trace(build), len(traces)


def vector(trace, name):
    return trace.input((expr.symbol(name, 0, 8),), DType.F32)


def test_many_equal_axes_take_few_traces():
    graph, traces = traced(lambda trace, total: total)
    assert len({x.shape for x in graph.inputs}) == len(graph.symbols) == 1
    assert not graph.guards
    assert traces <= 10


def test_a_late_size_reaches_every_axis_that_equals_it():
    graph, _ = traced(lambda trace, total: total + trace.input((5,), DType.F32))
    assert {x.shape for x in graph.inputs} == {(5,)}


def test_an_axis_that_turns_out_to_be_one_still_broadcasts():
    def finish(trace, total):
        single = vector(trace, "single")
        ir.require_equal(single.shape[0], 1, "sizes")
        return total + single

    graph, _ = traced(finish)
    assert graph.inputs[-1].shape == (1,)
    assert len(graph.symbols) == 1


def test_an_axis_that_is_one_through_another_still_broadcasts():
    def finish(trace, total):
        twin = vector(trace, "twin")
        total = total + twin
        ir.require_equal(twin.shape[0], 1, "sizes")
        return total + vector(trace, "free")

    graph, _ = traced(finish)
    assert [symbol.name for symbol in graph.symbols] == ["free"]


def test_sizes_that_contradict_each_other():
    def finish(trace, total):
        return ir.concat([total + trace.input((size,), DType.F32) for size in (5, 6)], 0)

    with pytest.raises(ShapeError, match="are 6 and 5"):
        traced(finish)
