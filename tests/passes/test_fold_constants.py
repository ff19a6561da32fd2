import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.elementwise import Map
from rushlight.ir.movement import Pad
from rushlight.ops.convolution import convolution
from rushlight.ops.normalization import batch_norm_by_statistics
from rushlight.passes.fold_constants import fold_constants
from tests.support.graphs import Loaded, dim, graph_of, open_device, randn
from tests.support.rewrites import dispatch_counts, nodes_of, rewritten


def constant(*shape, seed=0, dtype=np.float32):
    return ir.constant((np.abs(randn(*shape, seed=seed)) + 0.1).astype(dtype))


def constant_bytes(graph):
    return sum(node.outputs[0].numel * node.op.dtype.bits // 8 for node in nodes_of(graph, ir.Constant))


def test_a_batch_norm_is_left_to_the_convolutions_epilogue():
    def function(x):
        y = convolution(x, constant(5, 3, 3), constant(5), [1], [1], [1], False, [0], 1)
        return batch_norm_by_statistics(y, *(constant(5, seed=seed) for seed in range(1, 5)), 0.1, 1e-5)[0]

    graph = graph_of(function, (dim("batch", 3), 3, 7))
    assert len(nodes_of(rewritten(graph, [fold_constants], (randn(2, 3, 7),)), Map)) == 3
    fused, plain = dispatch_counts(graph, (randn(2, 3, 7),))
    assert fused == 1 < plain


def test_a_transposed_convolutions_weight_is_arranged_once():
    graph = graph_of(
        lambda x: convolution(x, constant(2, 3, 3), None, [2], [0], [1], True, [0], 1), (1, 2, 5)
    )
    after = rewritten(graph, [fold_constants], (randn(1, 2, 5),))
    assert [node.inputs[0] for node in nodes_of(after, Pad)] == list(after.inputs)


def test_results_that_differ_get_different_keys():
    def function(x):
        row = constant(4)
        return [x + row * 2, x + row * 3, x + constant(4, seed=1) * 2, x + (2 - row), x + (row - 2)]

    after = rewritten(graph_of(function, (4,)), [fold_constants], (randn(4),))
    assert len({node.op.key for node in nodes_of(after, ir.Constant)}) == 5


def test_nothing_is_read_before_the_upload():
    unread = ir.Constant("unread", (4,), DType.F32, lambda: pytest.fail("it was read"))()
    assert len(nodes_of(fold_constants(graph_of(lambda x: x + unread * 2, (4,))), Map)) == 1


def test_long_work_on_a_small_constant_is_left_to_the_device():
    def function(x):
        y = ir.broadcast_to(constant(2, 1), (2, 30_000))
        for _ in range(100):
            y = y * 0.99
        return x + y

    after = rewritten(graph_of(function, (30_000,)), [fold_constants], (randn(30_000),))
    assert 50 < len(nodes_of(after, Map)) < 100


def test_results_that_share_their_work_share_one_allowance():
    def function(x):
        y = ir.broadcast_to(constant(2, 1), (2, 30_000)) * 0.5
        return [x + y * (i + 2) for i in range(100)]

    after = rewritten(graph_of(function, (30_000,)), [fold_constants], (randn(30_000),))
    assert 1 < len(nodes_of(after, ir.Constant)) < 50


def shared(x):
    weight = constant(300, 300)
    return x * weight + weight * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + constant(300, 1) * constant(300),
        lambda x: x + ir.widen(constant(300, 300, dtype=np.float16)) * 2,
        lambda x: x + ir.broadcast_to(constant(300), (300, 300)),
        shared,
    ],
)
def test_it_declines_to_take_much_more_memory(function):
    graph = graph_of(function, (300,))
    assert constant_bytes(fold_constants(graph)) == constant_bytes(graph)


def test_an_integer_fault_is_left_for_the_call():
    graph = graph_of(lambda x: x + ir.constant(np.array([2**30, 1])) * 4, (2,))
    program = Loaded(graph, open_device("cpu"))
    with pytest.raises(rushlight.Error, match="32-bit"):
        program.check(randn(2))
