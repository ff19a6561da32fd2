"""Convolutions whose input is laid out for tensor cores, against PyTorch's in float64."""

from functools import partial

import numpy as np
import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.movement import Copy
from rushlight.ir.reference import interpret
from rushlight.ops.convolution import convolution
from rushlight.passes.block_channels import block_channels
from tests.support.graphs import Loaded, graph_of, has_tensor_cores, open_device, randn

# The input, the weight, and the stride, padding, dilation and groups.
CONVOLUTIONS = {
    "3 x 3": ((2, 16, 9, 11), (70, 16, 3, 3), (1, 1, 1, 1)),
    "strided and dilated": ((1, 8, 12, 13), (39, 8, 3, 2), (2, 0, 2, 1)),
    "along one axis": ((3, 24, 20), (35, 24, 5), (1, 2, 1, 1)),
}
LEFT_ALONE = {
    "ragged channels": ((1, 12, 6, 6), (8, 12, 3, 3), (1, 1, 1, 1)),
    "groups": ((2, 16, 6, 6), (8, 8, 3, 3), (1, 1, 1, 2)),
}


def build(name):
    """The graph, its input, and PyTorch's result."""
    import torch

    shape, weight_shape, (*options, groups) = (CONVOLUTIONS | LEFT_ALONE)[name]
    x, weight = randn(*shape), randn(*weight_shape)
    stride, padding, dilation = ([option] * (x.ndim - 2) for option in options)
    settings = None, stride, padding, dilation, False, [0] * (x.ndim - 2), groups
    expected = torch.convolution(torch.tensor(x).double(), torch.tensor(weight).double(), *settings)
    return graph_of(lambda x: convolution(x, ir.constant(weight), *settings), shape), x, expected.numpy()


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-3 * abs(expected).max())


@pytest.mark.parametrize("name", [*CONVOLUTIONS, *LEFT_ALONE])
def test_it_keeps_the_result(name):
    graph, x, expected = build(name)
    blocked = partial(block_channels, graph)
    assert blocked(half_precision=False) is graph
    assert any(isinstance(node.op, Copy) for node in blocked(True).nodes()) == (name in CONVOLUTIONS)
    assert_close(interpret(blocked(True), [x], {})[0], expected)


@pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_on_tensor_cores(name):
    graph, x, expected = build(name)
    call = Loaded(graph, open_device("tensor"), precision=DType.F16).executable.submit("forward", [x])
    assert_close(call.result()[0], expected)
    assert call.run.dispatches[-1].route == "f16_tensor_gemm_64x64"
