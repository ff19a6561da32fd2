"""Splits a functional graph between the device and the host.

The host keeps what takes no arithmetic on tensors: sums of sizes, and the views by which a result shares
memory with an input or with another result.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.frontends.dynamo.program import DeviceGraph
from rushlight.frontends.export.tensors import SYMBOLIC


class Partition:
    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        self._arguments = graph.find_nodes(op="placeholder")
        self._results = graph.output_node().args[0]
        attributes = {x: operator.attrgetter(x.target)(module) for x in graph.nodes if x.op == "get_attr"}
        self._constants = {node: x for node, x in attributes.items() if isinstance(x, torch.Tensor)}
        sources = [*self._arguments, *self._constants]

        results = {x for x in self._results if isinstance(x, Node)}
        sharers = Counter(map(_viewed, results))
        needed = set(results)
        self._on_host: list[Node] = []
        self._from_device: list[Node] = []
        for node in reversed(graph.nodes):
            if node not in needed or node.op != "call_function":
                continue
            base = _viewed(node)
            is_alias = base is not node and (base.op == "placeholder" or sharers[base] > 1)
            if is_alias or _is_of_sizes(node):
                self._on_host.insert(0, node)
                needed.update(node.all_input_nodes)
            else:
                self._from_device.append(node)
        self._orders = [_memory_order(node.meta["val"]) for node in self._from_device]
        self.on_device = DeviceGraph(module, sources, self._from_device)

    def sources(self, arguments: Sequence[Any]) -> list[Any]:
        """What the device's inputs are taken from."""
        return [*arguments, *self._constants.values()]

    def results(self, arguments: Sequence[Any], from_device: Sequence[Any]) -> list[Any]:
        values = {**dict(zip(self._arguments, arguments, strict=True)), **self._constants}
        for node, result, order in zip(self._from_device, from_device, self._orders, strict=True):
            values[node] = _like(result, node.meta["val"], order)
        for node in self._on_host:
            args, kwargs = _operands(node, values)
            values[node] = node.target(*args, **kwargs)
        return [values[x] if isinstance(x, Node) else x for x in self._results]


def _operands(node: Node, values: Mapping[Node, Any]) -> Any:
    return map_arg((node.args, node.kwargs), values.__getitem__)


def _viewed(node: Node) -> Node:
    """The tensor beneath any views."""
    while _is_view(node) or (node.target is operator.getitem and _is_view(node.args[0])):
        node = node.args[0]
    return node


def _is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(node.target.is_view)


def _is_of_sizes(node: Node) -> bool:
    if not isinstance(node.meta.get("val"), SYMBOLIC):
        return False
    if isinstance(node.target, OpOverload):
        return node.target is torch.ops.aten.sym_size.int and node.args[0].op == "placeholder"
    return all(isinstance(x.meta.get("val"), SYMBOLIC) for x in node.all_input_nodes)


def _memory_order(example: Any) -> list[int] | None:
    """How eager would lay out the axes, outermost first, unless that is in their own order."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [x if isinstance(x, int) else x.node.hint for x in example.stride()]
    long = [
        x for x, size in zip(strides, example.shape, strict=True) if not isinstance(size, int) or size > 1
    ]
    if None in strides or 0 in long or long == sorted(long, reverse=True):
        return None
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _like(result: Any, example: Any, order: Sequence[int] | None) -> Any:
    """The code that follows may take a view that only eager's layout allows."""
    if not isinstance(example, torch.Tensor):
        return result.item() if isinstance(result, torch.Tensor) else result
    if order is None:
        return result.to(example.device)
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=example.device).copy_(result)
