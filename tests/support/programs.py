"""Small programs for tests of what surrounds the kernels, each with its meaning in NumPy."""

import numpy as np

from rushlight import ir
from rushlight.api.device import gpu_of
from rushlight.api.model import Model
from rushlight.api.program import Program
from rushlight.core.dtypes import DType
from tests.support.pte_writer import Delegate, Method, ptd, pte

_random = np.random.default_rng(0)
WEIGHT = _random.standard_normal((5, 8), np.float32)
BIAS = _random.standard_normal(5, np.float32)
TABLE = _random.standard_normal((10, 4), np.float32)
MOST_ROWS = 6


def rows(count=3):
    """An input for `layer`."""
    return np.random.default_rng(count).standard_normal((count, 8), np.float32)


def layer_result(x):
    return np.maximum(x @ WEIGHT.T + BIAS, 0) * 2


def layer_delegate(*, external=False) -> Delegate:
    graph, shape = Delegate(), (MOST_ROWS, 5)
    x, weight = graph.input((MOST_ROWS, 8)), graph.constant(WEIGHT, "weight" if external else None)
    y = graph.call("aten.linear.default", x, weight, graph.constant(BIAS), shape=shape)
    return graph.returns(graph.call("aten.relu.default", y, shape=shape))


def layer(*, external=False, blob=None, backend="VulkanBackend") -> bytes:
    """A delegated linear layer on up to MOST_ROWS rows, then an op outside the delegate."""
    method, shape = Method(), (MOST_ROWS, 5)
    blob = layer_delegate(external=external).blob() if blob is None else blob
    y = method.delegate(blob, method.input((MOST_ROWS, 8), dynamic=True), shape=shape, backend=backend)
    return pte(forward=method.returns(method.call("aten::add.out", y, y, 1, shape=shape)))


def layer_weights() -> bytes:
    """The `.ptd` for `layer(external=True)`."""
    return ptd(weight=WEIGHT, unused=TABLE)


def counter() -> bytes:
    """Adds the rows of TABLE that its ids pick, up to four, to a running total, and returns that."""
    lookup = Delegate()
    table, ids = lookup.constant(TABLE), lookup.input((4,), "int32")
    picked = lookup.call("aten.embedding.default", table, ids, -1, False, False, shape=(4, 4))
    lookup.returns(lookup.call("aten.sum.dim_IntList", picked, [0], False, None, shape=(4,)))
    method = Method()
    step = method.delegate(lookup.blob(), method.input((4,), "int64", dynamic=True), shape=(4,))
    total = method.tensor((4,), state="total")
    updated = method.call("aten::add.out", total, step, 1, shape=(4,))
    method.call_raw("aten::copy_", total, updated, False, total)
    return pte(forward=method.returns(updated))


def from_ir(build, device, *inputs) -> Program:
    """A program that returns `build` of its inputs, each given as a shape or as (shape, dtype)."""

    def trace(graph):
        types = [x if x and isinstance(x[-1], DType) else (x, DType.F32) for x in inputs]
        results = build(*(graph.input(*type_) for type_ in types))
        return graph.finish(*results) if isinstance(results, tuple) else graph.finish([results])

    model = Model({"forward": ir.trace(trace)})
    return Program(model.load(gpu_of(device)), model)
