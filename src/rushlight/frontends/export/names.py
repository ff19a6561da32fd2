"""From the targets of a graph's nodes to the names in the table of lowerings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rushlight.frontends.export.control import CONTROL_FLOW
from rushlight.ops import LOWERINGS


def lowering_name(op: OpOverload) -> str:
    """Values have no memory to share, so a view takes the lowering of its `_copy` form."""
    name = str(op).removesuffix(".default")
    namespace, base, *overload = name.split(".")
    copying = ".".join([namespace, f"{base}_copy", *overload])
    return copying if name not in LOWERINGS and op.is_view and copying in LOWERINGS else name


def tensor_op(node: Node) -> Any:
    """The op that a node needs a lowering for, or None if it only handles tuples, sizes, checks or flow."""
    if node.op != "call_function" or is_control_flow(node):
        return None
    if is_functionalized(node):
        return node.args[0]
    if isinstance(node.target, OpOverload):
        return None if node.target is torch.ops.aten._assert_tensor_metadata.default else node.target
    return node.target if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def every_node(program: ExportedProgram) -> Iterator[Node]:
    """Those in the bodies of branches and loops too."""
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, GraphModule) else ()


def is_control_flow(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in CONTROL_FLOW


def is_functionalized(node: Node) -> bool:
    """Whether a node wraps a custom op that writes into its arguments."""
    return getattr(node.target, "__name__", "") in ("auto_functionalized", "auto_functionalized_v2")
