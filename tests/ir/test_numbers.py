"""What happens to numbers that the device cannot hold."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from tests.support.graphs import Loaded, graph_of


def test_an_int64_constant_that_a_kernel_needs_is_refused(device):
    graph = graph_of(lambda x: ir.where(x > 0, 2**63 - 1, ir.cast(x, DType.I64)), (3,))
    with pytest.raises(rushlight.Error, match="9223372036854775807 is outside the device's 32-bit range"):
        Loaded(graph, device)


def test_a_number_computed_from_sizes_never_wraps(device):
    n = expr.symbol("n", 0, 2000)
    loaded = Loaded(graph_of(lambda x: x * (n * n * n), (n,)), device)
    loaded.check(np.ones(1000, np.float32))
    with pytest.raises(rushlight.Error, match="32-bit range"):
        loaded.check(np.ones(2000, np.float32))


def test_float64_arithmetic_is_announced_but_a_float64_constant_is_not(caplog):
    graph_of(lambda x: x * ir.widen(ir.constant(np.arange(3.0))), (3,))
    assert not caplog.messages
    graph_of(lambda x: ir.cast(x, DType.F64) + 1, (3,))
    assert "no float64" in caplog.text


@pytest.mark.parametrize(
    ("name", "dtype"), [("and", DType.F32), ("shift_left", DType.BOOL), ("sub", DType.BOOL)]
)
def test_an_op_is_refused_on_a_type_that_it_does_not_have(name, dtype):
    with pytest.raises(rushlight.Error, match=f"{name} is not defined for {dtype}"):
        graph_of(lambda x: ir.apply(name, *[ir.cast(x, dtype)] * 2), (3,))


@pytest.mark.parametrize(
    "move", [lambda y: ir.flip(y, 0), lambda y: ir.pad(y, [1], [0]), lambda y: ir.concat([y, y], 0)]
)
def test_a_half_is_rounded_before_a_step_even_if_it_was_moved(device, move):
    graph = graph_of(lambda x: ir.apply("floor", move(ir.cast(x, DType.F16) * 0.9999)), (2,))
    Loaded(graph, device).check(np.array([1, 3], np.float32))


def test_halves_that_are_equal_once_rounded_tie(device):
    def choices(x):
        halves = ir.cast(x, DType.F16) + 1024
        return [
            ir.reduce("argmax", halves, [0]),
            ir.argsort(ir.cast(x, DType.F16) + 1025, 0, descending=True),
        ]

    Loaded(graph_of(choices, (2,)), device).check(np.array([0.125, 0.25], np.float32))
