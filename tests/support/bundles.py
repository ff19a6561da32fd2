"""A program that uses all that a plan can hold, and the calls that the native executor and the player must
both get right. Each released format has a stored copy, which is never written again:

    python -m tests.support.bundles tests/bundles/format_2
"""

import json
import math
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from rushlight import ir
from rushlight.api.bundle import PROFILES
from rushlight.api.model import Model
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import control, randomness
from rushlight.ir.complex import join, parts
from rushlight.ir.measuring import truth
from rushlight.ir.reference import interpret
from rushlight.ops.selection import nonzero
from rushlight.plan.bundle import write_bundle
from rushlight.plan.bundle.manifest import MANIFEST, Blob

STORED = sorted((Path(__file__).parents[1] / "bundles").glob("format_*"))

WEIGHT = np.sin(np.arange(32, dtype=np.float32)).reshape(4, 8)
TABLE = np.arange(30, dtype=np.float32).reshape(10, 3)
START = np.array([1, 2, 3, 4], np.float32)
FACTS = [True, 1.5, "text", [1, None]]


@cache
def sample_model() -> Model:
    total = ir.State("total", (4,), DType.F32, lambda: START)()
    calls = ir.State("calls", (1,), DType.I32)()
    table = ir.constant(TABLE, key="/home/someone/private/table")

    def forward(trace):
        x, ids = trace.input((expr.symbol("rows", 0, 6), 8), DType.F32), trace.input((2,), DType.I64)
        y = ir.linear(x, ir.constant(WEIGHT))
        updates = {total: total + ir.reduce("sum", y, [0]), calls: calls + 1}
        return trace.finish([y, ir.take(table, ids), ids + 1], updates)

    def peek(trace):
        return trace.finish([total * 1, calls * 1], literals={2: FACTS})

    def window(trace):
        start, ids = ir.host_element(trace.input((1,), DType.I64), 0), trace.input((1,), DType.I32)
        ir.require_le(start + 2, 10, "the window ends at {left}, after {right}")
        return trace.finish([ir.narrow(table, 0, start, 2), ir.take(table, ids * 2)])

    def extremes(trace):
        return trace.finish([], literals={0: -math.inf, 1: 2**63 - 1})

    return Model({method.__name__: ir.trace(method) for method in (forward, peek, window, extremes)})


@cache
def flow_model() -> Model:
    """The sample, with what format 2 added."""

    def is_large(z):
        return truth(ir.reduce("sum", ir.apply("abs", parts(z)[0]), [0]) > 1)

    def halve(trace):
        """Infinity never becomes small."""

        def body(_, carried):
            z = join(*(part / 2 for part in parts(carried[1])))
            return [carried[0] + 1, z], is_large(z)

        z = trace.input((expr.symbol("count", 0, 6),), DType.C64)
        rounds, z = control.while_loop([0, z], is_large(z), body)
        return trace.finish([rounds, z, ir.select(nonzero(parts(z)[1] > 0), 0, -1)])

    def noise(trace):
        return trace.finish(control.counted_loop([], 100, lambda *_: [randomness.uniform([2])]))

    return Model({**sample_model().graphs, "halve": ir.trace(halve), "noise": ir.trace(noise)})


def check_flow(execute, manual_seed, refusal):
    """`execute(method, inputs)` gives arrays, and ends a loop after a few hundred rounds."""
    for z, expected in (([3 + 4j, 2 + 8j, -1j], (3, [1])), ([0.5 + 1j], (0, [0]))):
        rounds, halved, last = execute("halve", [np.array(z, np.complex64)])
        assert (rounds, last.tolist()) == expected
        assert (halved.view(np.complex64).ravel() * 2.0**rounds).tolist() == z
        for bad, reason in ((math.inf, "did not end within"), (-1j, "before the start")):
            with pytest.raises(refusal, match=reason):
                execute("halve", [np.array([bad], np.complex64)])

    manual_seed(5 << 32 | 7)
    state = {"the random key": np.array([7, 5], np.int32)}
    draws = [execute("noise", [])[0] for _ in range(2)]
    assert np.array_equal(draws, [interpret(flow_model().graphs["noise"], [], state)[0] for _ in range(2)])
    assert len(np.unique(draws)) == 400


def rows(count):
    return np.cos(np.arange(8 * count, dtype=np.float32)).reshape(count, 8)


def check_sample(execute, reset, refusal):
    """`execute(method, inputs, outputs)` gives arrays, and a bad call raises `refusal`."""
    ids = np.array([9, 0])

    def assert_state(expected, count):
        total, calls, facts = execute("peek", [], None)
        np.testing.assert_allclose(total, expected, atol=1e-4)
        assert (calls.tolist(), facts) == ([count], FACTS)

    expected = START
    for count in (6, 1, 0, 2):
        y, picked, following = execute("forward", [rows(count), ids], None)
        np.testing.assert_allclose(y, rows(count) @ WEIGHT.T, atol=1e-5, strict=True)
        np.testing.assert_array_equal(picked, TABLE[ids], strict=True)
        np.testing.assert_array_equal(following, ids + 1, strict=True)
        expected = expected + y.sum(0)
    assert execute("forward", [rows(3), ids], []) == [None, None, None]
    expected = expected + (rows(3) @ WEIGHT.T).sum(0)
    assert_state(expected, 5)

    one = np.array([1], np.int32)
    for method, inputs, reason in [
        ("forward", [rows(7), ids], "input 0 .* dimension 0 must be from 0 to 6"),
        ("forward", [rows(2).reshape(4, 4), ids], "input 0 .* dimension 1 must be 8"),
        ("forward", [rows(1)[0], ids], "input 0 .* must have rank 2"),
        ("forward", [rows(1), ids + 1], "input 1 holds the index 10, which is out of range"),
        ("forward", [rows(1), np.array([0, 2**32])], "4294967296"),
        ("forward", [rows(1)], "2 inputs"),
        ("window", [np.array([9]), one], "the window ends at 11, after 10"),
        ("window", [np.array([-1]), one], "position or size of -1"),
        ("window", [np.array([0]), one * 5], "an index is out of range"),
        ("absent", [], "there is no method"),
    ]:
        with pytest.raises(refusal, match=reason):
            execute(method, inputs, None)
    assert_state(expected, 5)

    window, picked = execute("window", [np.array([8]), one], None)
    assert (window.tolist(), picked.tolist()) == (TABLE[8:].tolist(), TABLE[2:3].tolist())
    assert execute("extremes", [], None) == [-math.inf, 2**63 - 1]
    reset()
    assert_state(START, 0)


def edit_manifest(folder, change):
    manifest = json.loads((folder / MANIFEST).read_bytes())
    change(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def replace_plan(folder, data: bytes):
    """Make `data` the bundle's only plan, with a digest that matches."""
    blob = Blob.of(data)
    (folder / "plans" / f"{blob.sha256}.json").write_bytes(data)
    edit_manifest(folder, lambda m: m.update(plans=[m["plans"][-1] | {"file": vars(blob)}]))


if __name__ == "__main__":
    write_bundle(Path(sys.argv[1]), map(flow_model().compile, PROFILES), {})
