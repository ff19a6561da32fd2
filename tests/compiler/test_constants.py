"""Constants share a buffer only if they hold the same numbers, and keep their values when stacked or cut."""

from functools import partial

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import weights
from rushlight.passes.split_weights import split_weights
from tests.support.graphs import Loaded, graph_of, open_device, randn
from tests.support.rewrites import rewritten


def test_equal_bytes_of_different_types_do_not_share_a_buffer():
    long = np.array([1, 2], np.int64)
    same_bytes = [ir.constant(long), ir.constant(long.view(np.int32))]
    graph = graph_of(lambda x: [ir.cast(x, table.dtype) + table for table in same_bytes], (1,))
    Loaded(graph, open_device("cpu")).check(np.ones(1, np.float32))


def test_the_same_elements_in_two_shapes_are_cut_into_different_rows():
    elements = randn(48)
    wide, tall = (ir.constant(elements.reshape(-1, width)) for width in (3, 4))
    cuts = [weights.rows(table, 1, 2) for table in (wide, tall)]
    graph = graph_of(lambda x: [x + cut for cut in cuts], (1,))
    Loaded(graph, open_device("cpu")).check(np.ones(1, np.float32))


@pytest.mark.parametrize("order", [1, -1])
def test_merged_layers_keep_scales_of_different_types(order):
    codes = [ir.constant(np.arange(seed, seed + 64, dtype=np.int8).reshape(2, 32)) for seed in (0, 1)]
    scales = [
        ir.constant(np.array([[1.001], [0.333]], np.float16)),
        ir.constant(np.array([[1e6], [1e-9]], DType.BF16.numpy)),
    ]
    matrices = [ir.dequantize(*parts, 32) for parts in zip(codes, scales, strict=True)][::order]
    graph = graph_of(lambda x: [ir.linear(x, matrix) for matrix in matrices], (1, 32))
    Loaded(graph, open_device("cpu")).check(randn(1, 32))


def test_a_split_table_takes_indices_of_a_narrow_type():
    table = ir.constant(randn(300, 4))
    graph = graph_of(lambda x: ir.take(table, ir.cast(x, DType.U8)), (3,))
    rewritten(graph, [partial(split_weights, binding_bytes=1024)], [np.array([0, 70, 255], np.float32)])


def test_a_weight_beyond_half_precision_is_refused():
    graph = graph_of(lambda x: ir.linear(x, ir.constant(np.full((2, 4), -1e5, np.float32))), (1, 4))
    with pytest.raises(rushlight.Error, match='precision="f32"'):
        Loaded(graph, open_device("cpu"), precision=DType.F16).check(randn(1, 4))
