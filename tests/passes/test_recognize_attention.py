import itertools
import math

import numpy as np
import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.attention import Attention
from rushlight.ir.matmul import Matmul
from rushlight.ir.views import View
from rushlight.ops.normalization import safe_softmax
from rushlight.passes.compose_views import compose_views
from rushlight.passes.recognize_attention import recognize_attention
from rushlight.passes.simplify_attention import simplify_attention
from tests.support.graphs import dim, graph_of, randn
from tests.support.rewrites import dispatch_counts, nodes_of, rewritten

PASSES = [recognize_attention, simplify_attention, compose_views]
LOWEST = float(np.finfo(np.float32).min)


def softmax(scores):
    return ir.softmax(scores, -1)


def guarded_softmax(scores):
    """As PyTorch decomposes SDPA."""
    seen = ir.reduce("sum", ir.apply("not", ir.apply("eq", scores, -math.inf)), [-1], keep=True)
    return ir.where(ir.apply("not", seen), 0.0, softmax(scores))


def repeat_kv(x, copies):
    batch, groups, *rest = x.shape
    spread = ir.broadcast_to(ir.unsqueeze(x, 2), (batch, groups, copies, *rest))
    return ir.reshape(spread, (batch, groups * copies, *rest))


def attention_graph(weigh, *, groups=4, scale=1.0, dtype=DType.F32, sizes=None):
    """`weigh` takes the scores and a number for each key, and gives the weights."""
    batch, queries, keys = sizes or (dim("batch", 3), dim("queries", 9), dim("keys", 9))

    def function(q, k, v, by_key):
        q, k, v = (ir.move_axis(ir.cast(x, dtype), 1, 2) for x in (q, k, v))
        k, v = (repeat_kv(x, 4 // groups) for x in (k, v))
        q, k = (q, ir.transpose(k)) if scale == 1 else (q * scale, ir.transpose(k) * scale)
        weights = weigh(ir.matmul(q, k), ir.reshape(by_key, (batch, 1, 1, keys)))
        return ir.move_axis(ir.matmul(weights, v), 2, 1)

    shapes = (batch, queries, 4, 8), (batch, keys, groups, 8), (batch, keys, groups, 4), (batch, keys)
    return graph_of(function, *shapes)


def call(batch=2, queries=3, keys=5, groups=4):
    """`by_key` is negative throughout the last sequence, which hides all its keys."""
    by_key = randn(batch, keys)
    by_key[0, 0], by_key[-1] = 1, -1
    return randn(batch, queries, 4, 8), randn(batch, keys, groups, 8), randn(batch, keys, groups, 4), by_key


def spoiled_calls():
    """Calls in which one query, key or value, hidden or not, holds a number that is not finite."""
    for operand, position, number in itertools.product(range(3), (0, 1), (math.nan, math.inf, -math.inf)):
        inputs = call()
        inputs[3][0, 1] = -1
        inputs[operand][0, position, :, 2] = number
        yield inputs


def hidden(by_key, low=-math.inf):
    return ir.where(by_key < 0, low, 0.0)


SPELLINGS = {
    "bare": lambda s, m: softmax(s),
    "divided": lambda s, m: softmax(m + s / 3),
    "scaled_after_the_mask": lambda s, m: softmax((s + m) * 0.5),
    "lowest_finite": lambda s, m: softmax(s * 0.3 + hidden(m, LOWEST)),
    "minus_infinity": lambda s, m: softmax(s * 0.3 + hidden(m)),
    "masked_fill": lambda s, m: softmax(ir.where(m < 0, -math.inf, s + m)),
    "where": lambda s, m: softmax(ir.where(m >= 0, s, LOWEST)),
    "filled_over_a_mask": lambda s, m: softmax(ir.where(m < 0, LOWEST, s + hidden(m))),
    "mild_fill": lambda s, m: softmax(ir.where(m < 0, -3.0, s)),
    "filled_twice": lambda s, m: softmax(ir.where(m < 0.5, ir.where(m < 0, -1e4, s) * 2, -math.inf) + m),
    "guarded": lambda s, m: guarded_softmax(s + hidden(m)),
    "safe": lambda s, m: safe_softmax(s + hidden(m), -1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    after = rewritten(attention_graph(SPELLINGS[name]), PASSES, call(), call(3, 1, 1), *spoiled_calls())
    assert len(nodes_of(after, Attention)) == 1
    assert not nodes_of(after, Matmul)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("sizes", [None, (1, 3, 5)])
def test_inputs_are_read_in_place(groups, sizes):
    graph = attention_graph(SPELLINGS["guarded"], groups=groups, scale=0.6, sizes=sizes)
    after = rewritten(graph, PASSES, call(1 if sizes else 2, groups=groups))
    [node] = nodes_of(after, Attention)
    assert (node.inputs[:3], node.outputs) == (after.inputs[:3], after.outputs)


def test_half_precision_with_a_softmax_in_f32():
    def weigh(scores, by_key):
        return ir.cast(softmax(ir.widen(scores * 0.3 + ir.cast(by_key, DType.F16))), DType.F16)

    assert nodes_of(rewritten(attention_graph(weigh, dtype=DType.F16), PASSES, call()), Attention)


@pytest.mark.parametrize(("name", "kernels"), [("minus_infinity", "cpu"), ("lowest_finite", "gpu")])
def test_it_matches_the_plain_lowering_on_a_device(name, kernels):
    graph = attention_graph(SPELLINGS[name], groups=2, sizes=(2, dim("queries", 9), 5))
    fused, plain = dispatch_counts(
        graph, call(queries=1, groups=2), call(queries=7, groups=2), kernels=kernels
    )
    assert fused < plain


OTHERS = {
    "softmax_over_queries": lambda s, m: ir.softmax(s, -2),
    "soft_capping": lambda s, m: softmax(ir.apply("tanh", s)),
    "negative_scale": lambda s, m: softmax(s * -1.0),
    "rounded_on_purpose": lambda s, m: softmax(ir.widen(ir.cast(s, DType.F16))),
    "scaled_by_a_tensor": lambda s, m: softmax(s * m),
    "weights_masked_afterwards": lambda s, m: ir.where(m < 0, 0.0, softmax(s)),
    "guard_of_other_scores": lambda s, m: ir.where(
        ir.apply("eq", ir.reduce("max", s + hidden(m), [-1], keep=True), -math.inf), 0.0, softmax(s)
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_it_declines_other_formulas(name):
    graph = attention_graph(OTHERS[name], sizes=(2, 5, 5))
    assert not nodes_of(rewritten(graph, PASSES, call(queries=5)), Attention)


def test_it_declines_when_the_weights_are_a_result():
    def function(x):
        weights = softmax(ir.matmul(x, ir.transpose(x)))
        return [ir.matmul(weights, x), weights]

    assert not nodes_of(rewritten(graph_of(function, (2, 3, 4)), PASSES), Attention)


def masked(mask):
    return graph_of(lambda q, k: ir.attention(q, k, k, ir.constant(mask)), (1, 3, 2, 4), (1, 5, 2, 4))


@pytest.mark.parametrize(("mask", "operands"), [(np.ones((3, 5), bool), 3), (np.tri(3, 5, 2, dtype=bool), 4)])
def test_only_an_empty_mask_is_dropped(mask, operands):
    after = rewritten(masked(mask), [simplify_attention], (randn(1, 3, 2, 4), randn(1, 5, 2, 4)))
    [node] = nodes_of(after, Attention)
    assert (len(node.inputs), node.op.causal_offset) == (operands, None)


def test_a_mask_that_is_long_to_work_out_is_kept():
    def function(q):
        mask = ir.unsqueeze(ir.iota(2048), 1) + ir.iota(2048) >= 0
        for _ in range(20):
            mask = mask & mask
        return ir.attention(q, q, q, mask)

    [node] = nodes_of(simplify_attention(graph_of(function, (1, 2048, 1, 4))), Attention)
    assert (len(node.inputs), node.op.causal_offset) == (4, None)


def test_heads_that_are_tiled_instead_of_repeated_stay():
    def function(q, k):
        tiled = ir.reshape(ir.broadcast_to(ir.unsqueeze(k, 1), (1, 2, 2, 5, 4)), (1, 4, 5, 4))
        return ir.attention(q, *[ir.move_axis(tiled, 1, 2)] * 2)

    graph = graph_of(function, (1, 3, 4, 4), (1, 2, 5, 4))
    [node] = nodes_of(rewritten(graph, PASSES, (randn(1, 3, 4, 4), randn(1, 2, 5, 4))), Attention)
    assert node.inputs[1].shape[2] == 4


@pytest.mark.parametrize(
    ("shape", "strides", "views"),
    [((2, 4, 3), (1, 6, 2), 1), ((3, 8), (1, 3), 2), ((4, 3), (6, 2), 2), ((2, 4, 6), (0, 6, 1), 2)],
)
def test_only_a_permutation_that_keeps_to_the_axes_below_is_composed(shape, strides, views):
    graph = graph_of(lambda x: ir.strided(ir.narrow(x, 1, 2, 6), shape, strides), (4, 9))
    assert len(nodes_of(rewritten(graph, [compose_views], (randn(4, 9),)), View)) == views
