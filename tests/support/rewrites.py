"""Checks that a pass keeps a graph's meaning."""

import numpy as np

from rushlight.ir.graph import merge_equal_nodes
from rushlight.ir.reference import interpret
from tests.support.graphs import Loaded, open_device, randn


def rewritten(graph, passes, *calls):
    """The graph after `passes`, which must give what it gave before on each call's inputs."""
    after = merge_equal_nodes(graph)
    for rewrite in passes:
        after = rewrite(after)
    for inputs in calls:
        for got, expected in zip(interpret(after, inputs), interpret(graph, inputs), strict=True):
            tolerance = 4e-3 if expected.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
    return after


def spoiled(*shape):
    """Random rows, of which the first three hold a NaN and the two infinities."""
    x = randn(*shape)
    x.reshape(-1, shape[-1])[:3, 1] = np.nan, np.inf, -np.inf
    return x


def nodes_of(graph, kind):
    return [node for node in graph.nodes() if isinstance(node.op, kind)]


def dispatch_counts(graph, *calls, kernels="cpu"):
    """The dispatches of the last call, with all passes and as the plain lowering. Both are checked."""
    programs = [Loaded(graph, open_device(kernels), fuse=fuse) for fuse in (True, False)]
    return tuple([len(program.check(*inputs)) for inputs in calls][-1] for program in programs)
