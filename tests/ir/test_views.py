"""Chains of views, which collapse by algebra, against NumPy making each in turn."""

import itertools
import random

import numpy as np
import pytest

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.ir.reference import evaluate
from rushlight.ops.shapes import slice_range, split, unbind
from tests.support.graphs import Loaded, graph_of, randn

N = expr.symbol("n", 0, 6)


def random_view(rng, x, array, live):
    """One more view, of the value and of its array."""
    axis = rng.randrange(x.rank)
    match rng.choice(["permute", "merge", "split", "flip", "slice", "broadcast"]):
        case "permute":
            order = rng.sample(range(x.rank), x.rank)
            return ir.permute(x, order), array.transpose(order)
        case "flip":
            return ir.flip(x, axis), np.flip(array, axis)
        case "slice":
            start, step = rng.randrange(2), rng.randint(1, 2)
            length = expr.ceildiv(expr.maximum(x.shape[axis] - start, 0), step)
            return ir.narrow(x, axis, start, length, step), array[
                (*[slice(None)] * axis, slice(start, None, step))
            ]
        case "broadcast":
            shape = (*x.shape[:axis], 2, *x.shape[axis:])
            wide = np.broadcast_to(np.expand_dims(array, axis), tuple(map(live, shape)))
            return ir.broadcast_to(ir.unsqueeze(x, axis), shape), wide
        case "merge":
            shape = (*x.shape[:axis], expr.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        case _:
            factor = next(n for n in (*rng.sample([2, 3], 2), 1) if expr.divides(n, x.shape[axis]))
            shape = (*x.shape[:axis], *rng.sample([factor, x.shape[axis] // factor], 2), *x.shape[axis + 1 :])
    return ir.reshape(x, shape), array.reshape(tuple(map(live, shape)))


@pytest.mark.parametrize("n", [0, 1, 2, 5, 6])
def test_a_chain_of_views_reads_what_numpy_reads(n):
    def live(size):
        return expr.evaluate(size, {"n": n})

    rng = random.Random(n)
    for _ in range(150):
        shape = [rng.choice([1, 2, 3, 4, 6, N]) for _ in range(rng.randint(1, 4))]
        x = source = ir.Trace({}).input(shape, DType.I32)
        array = data = np.arange(live(x.numel), dtype=np.int32).reshape([live(size) for size in shape])
        for _ in range(6):
            x, array = random_view(rng, x, array, live)
        np.testing.assert_array_equal(evaluate([x], {source: data}, live)[0], array, strict=True)


@pytest.mark.parametrize("step", [1, 2])
def test_a_slice_of_a_dynamic_axis_is_clamped_as_pythons_is(step):
    size, free = expr.symbol("n", 0, 9), expr.symbol("free", -11, 11)
    ends = [None, -20, -5, -2, 0, 2, 5, 20, 2**63 - 1, free]
    for start, end in itertools.product(ends, ends):
        first, length = slice_range(size, start, end, step)
        for n, number in itertools.product((0, 1, 3, 6, 9), (-11, -2, 0, 4, 11)):
            point = {"n": n, "free": number}
            bounds = (number if bound is free else bound for bound in (start, end))
            expected = range(n)[slice(*bounds, step)]
            if length == 1 and not expected:
                continue  # A guard refuses this call.
            begin = expr.evaluate(first, point)
            assert range(begin, begin + expr.evaluate(length, point) * step, step) == expected


def test_a_slice_at_a_host_position_is_no_longer_than_its_length():
    position, count = expr.symbol("position", 0, 1 << 30), expr.symbol("count", 0, 16)
    assert expr.upper(slice_range(4096, position, position + count, 1)[1]) == 16


def test_a_long_chain_of_shuffles_makes_a_short_shader(device):
    def shuffle(x):
        for _ in range(30):
            x = ir.reshape(ir.permute(x, (2, 0, 1)), (3, 5, 7))
        return x

    loaded = Loaded(graph_of(shuffle, (3, 5, 7)), device)
    loaded.check(randn(3, 5, 7), tolerance=0)
    assert sum(len(shader.source) for shader in loaded.executable.plan.shaders) < 20_000


def test_sizes_that_must_be_equal_become_one_symbol():
    graph = graph_of(lambda x, y: x + y, [expr.symbol("a", 0, 8)], [expr.symbol("b", 0, 8)])
    assert graph.inputs[0].shape == graph.inputs[1].shape
    assert len(graph.symbols) == 1
    assert not graph.guards


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ir.reshape(x, (4, -1)), "must be equal"),
        (lambda x: ir.reshape(x, (-2, -3)), "cannot reshape"),
        (lambda x: ir.permute(x, (0, 0)), "not an order"),
        (lambda x: ir.select(x, 1, 3), "needs 4 elements"),
        (lambda x: ir.select(x, 2, 0), "no axis 2"),
        (lambda x: ir.broadcast_to(x, (4, 3)), "must be equal"),
        (lambda x: ir.concat([x, ir.transpose(x)], 0), "must be equal"),
        (lambda x: ir.argsort(x, 1, count=4), "cannot pick 4"),
        (lambda x: unbind(ir.broadcast_to(x, (1 << 30, 2, 3))), "limit is 16384"),
        (lambda x: split(ir.broadcast_to(x, (1 << 30, 2, 3)), 2), "limit is 16384"),
        (lambda x: ir.take(x, x), "cannot index"),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, message):
    with pytest.raises(ShapeError, match=message):
        graph_of(build, (2, 3))
