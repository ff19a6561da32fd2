"""Work that exceeds a device's limits or a driver's patience."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from tests.support.graphs import Loaded, dim, graph_of, randn, weight
from tests.support.programs import from_ir

BINDING = 32 << 10


@pytest.fixture(scope="module")
def small():
    with rushlight.Device(limits={"max-storage-buffer-binding-size": BINDING}) as device:
        yield device


def largest_buffer(executable):
    return max(buffer.size for buffer in executable.plan.buffers)


@pytest.mark.parametrize("kind", ["f32", "f16", "int8", "int4"])
def test_a_tied_table_over_the_binding_limit_is_split(small, kind):
    rows = {"f32": 301, "f16": 601, "int8": 1201, "int4": 2301}[kind]
    table = weight(kind, rows, 64)

    def build(trace):
        ids, x = trace.input([rows // 16 + 2], DType.I64), trace.input([dim("rows", 3), 64], DType.F32)
        return trace.finish(
            [ir.reduce("sum", ir.take(table, ids), [1]), ir.linear(x, ir.cast(table, DType.F32))]
        )

    loaded = Loaded(ir.trace(build), small)
    assert largest_buffer(loaded.executable) <= BINDING
    ids = np.array([*range(0, rows, 16), rows - 1])
    for count in (3, 1):
        loaded.check(ids, randn(count, 64), tolerance=1e-3 if kind == "f16" else 2e-5)


def test_the_right_operand_of_a_plain_product_is_split(small):
    loaded = Loaded(graph_of(lambda x: ir.matmul(x, ir.constant(randn(64, 301))), (2, 64)), small)
    assert largest_buffer(loaded.executable) <= BINDING
    loaded.check(randn(2, 64))


def test_a_weight_in_more_parts_than_a_kernel_can_bind():
    table = randn(1500, 64)
    with rushlight.Device(profile="baseline", limits={"max-storage-buffer-binding-size": BINDING}) as device:
        program = from_ir(
            lambda ids: ir.linear(ir.take(ir.constant(table), ids), ir.constant(table)),
            device,
            ((2,), DType.I64),
        )
        np.testing.assert_allclose(program([1499, 128]), table[[1499, 128]] @ table.T, atol=1e-4)


def test_what_cannot_be_split_is_refused(small):
    with pytest.raises(rushlight.Error, match="binding limit of 32768"):
        from_ir(lambda x: x + 1, small, (BINDING,))


@pytest.mark.slow
def test_a_150_mib_table_under_baseline():
    table = np.arange(38_400, dtype=np.float32)[:, None] + np.zeros(1024, np.float32)
    constant, ids = ir.constant(table, "table"), [0, 32_767, 32_768, 38_399]

    def build(positions, x):
        return ([ir.take(constant, positions), ir.linear(x, constant)],)

    with rushlight.Device(profile="baseline") as device:
        program = from_ir(build, device, ((4,), DType.I64), (1, 1024))
        rows, products = program(ids, np.eye(1, 1024, 1023))
        assert 150 << 20 <= device.stats.live_bytes < 151 << 20
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_array_equal(products[0], table[:, 0])


LONG = 300_001
"""Lavapipe 22 silently ends a thread's loops after 65,535 turns in all."""

LONG_WORK = {
    "sum": lambda x: ir.reduce("sum", x, [1]),
    "sum of columns": lambda x: ir.reduce("sum", ir.reshape(x, (LONG, 2)), [0]),
    "softmax": lambda x: ir.softmax(x, 1),
    "norm": lambda x: ir.norm(x, None, 1e-5, center=True),
    "linear": lambda x: ir.linear(x, ir.constant(np.ones((3, LONG), np.float32))),
    "product": lambda x: ir.matmul(x, ir.transpose(x)),
}


@pytest.mark.parametrize("kernels", ["device", pytest.param("gpu_kernels", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LONG_WORK)
def test_long_reductions_reach_the_last_element(request, name, kernels):
    x = np.zeros((2, LONG), np.float32)
    x[:, 0], x[:, -1] = 1, 12
    Loaded(graph_of(LONG_WORK[name], x.shape), request.getfixturevalue(kernels)).check(x, tolerance=1e-4)


def test_long_work_is_cut_into_submissions(device, monkeypatch):
    def chain(x):
        for layer in range(8):
            x = ir.linear(x, weight("f32", 32, 32, seed=layer))
        return x

    def run():
        before = device.stats.submissions
        return program(randn(16, 32)), device.stats.submissions - before

    program = from_ir(chain, device, (16, 32))
    whole, one = run()
    monkeypatch.setattr(device._gpu, "flops_per_submission", 2 * 16 * 32 * 32)
    cut, several = run()
    assert one == 1
    assert several >= 4
    np.testing.assert_array_equal(cut, whole)
