"""The matrices of a graph that was traced from Transformers, quantised and cached as a family's are."""

from __future__ import annotations

from functools import partial

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.expert_tensors import read_across_experts
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.checkpoints.shards import Derived
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.ir import Value
from rushlight.ir.elementwise import is_widening
from rushlight.ir.graph import Node, substitute
from rushlight.ir.matmul import Linear, Matmul
from rushlight.ir.movement import Take
from rushlight.ir.views import dense_strides, layout, unreshaped


class TracedTensors(SafetensorsTensors):
    """Transformers may rename, join and transpose tensors as it loads them, so they come from its model."""

    def __init__(self, repository: Repository, weights: str | None) -> None:
        super().__init__(repository, weights, tied=False, ignored="")
        self.weights = nn.Weights(self)
        self._originals: dict[str, Array] = {}

    def adopt(self, graph: ir.Graph) -> ir.Graph:
        """The same graph, reading its matrices from here. Routers and tables of positions stay exact."""
        vocabulary = graph.outputs[0].shape[-1]
        experts = {x.shape[0] for node in graph.nodes() if (x := _parameter(node.outputs[0], rank=3))}
        replacements: dict[Value, Value | None] = {}
        for node in graph.nodes():
            if isinstance(node.op, Linear) and node.inputs[1].shape[0] not in experts:
                replacements[node.inputs[1]] = self._matrix(node.inputs[1])
            elif isinstance(node.op, Take) and node.inputs[0].shape[0] == vocabulary:
                replacements[node.inputs[0]] = self._matrix(node.inputs[0])
            elif isinstance(node.op, Matmul):
                replacements[node.outputs[0]] = self._by_experts(node)
        return substitute(graph, {old: new for old, new in replacements.items() if new})

    def release_originals(self) -> None:
        """Once they have been quantised, so that the host need not hold the model."""
        if self.cache_entry():
            self._originals.clear()

    def _matrix(self, x: Value) -> Value | None:
        """GPT-2 and its like store a matrix with a row for each input, and multiply by a view of it."""
        base, view = layout(x)
        if (stored := _parameter(base, rank=2)) is None or view.offset != 0:
            return None
        for is_transposed in (False, True):
            if view == layout(ir.transpose(base) if is_transposed else base)[1]:
                return ir.cast(self._offered(stored, is_transposed).matrix("weight", *_sizes(x)), x.dtype)
        return None

    def _by_experts(self, node: Node) -> Value | None:
        """Transformers multiplies each row by a copy of its expert's matrix. We group the rows instead."""
        x, matrices = node.inputs if node.inputs[0].shape[1] == 1 else node.inputs[::-1]
        taken, view = layout(matrices)
        if x.shape[1] != 1 or not isinstance(taken.op, Take) or view.offset != 0:
            return None
        (table, chosen), (rows, outputs, inputs) = taken.inputs, matrices.shape
        stored = _parameter(unreshaped(table), rank=3)
        if stored is None or table.shape[0] != stored.shape[0] or chosen.numel != rows:
            return None
        is_transposed = view.strides == (outputs * inputs, 1, outputs)
        expected = (inputs, outputs) if is_transposed else (outputs, inputs)
        if stored.shape[1:] != expected or not (is_transposed or view.strides == dense_strides(view.shape)):
            return None
        is_chosen = ir.apply("eq", ir.reshape(chosen, (rows, 1)), ir.iota(stored.shape[0]))
        routing = nn.route(ir.cast(is_chosen, DType.F32), 1)
        sorted_rows = routing.dispatch(ir.reshape(x, (rows, inputs)))
        y = nn.expert_linear(self._offered(stored, is_transposed), sorted_rows, routing, expr.upper(outputs))
        return ir.reshape(ir.take(y, routing.rows, checked=False), node.outputs[0].shape)

    def _offered(self, stored: ir.Constant, is_transposed: bool) -> nn.Weights:
        """A module whose `weight` is this constant."""
        module = f"traced.{stored.key}{'.transposed' * is_transposed}"
        array, name = stored.array(), f"{module}.weight"
        self._originals[name] = array = array.swapaxes(-1, -2) if is_transposed else array
        height, width = array.shape[-2:]

        def read(expert: int, rows: slice) -> Array:
            return np.asarray(self._originals[name].reshape(-1, height, width)[expert, rows], np.float32)

        self._shards.derive(name, Derived(array.shape, partial(read_across_experts, read, height)), [])
        return self.weights[module]


def _parameter(x: Value, rank: int) -> ir.Constant | None:
    op = x.inputs[0].op if is_widening(x) else x.op
    return op if isinstance(op, ir.Constant) and op.dtype.is_float and len(op.shape) == rank else None


def _sizes(x: Value) -> list[int]:
    return [expr.upper(size) for size in x.shape]
