"""From the targets of a graph's nodes to the names in the table of lowerings."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from rushlight.ops import LOWERINGS


def lowering_name(op: OpOverload) -> str:
    """Values have no memory to share, so a view takes the lowering of its `_copy` form."""
    name = str(op).removesuffix(".default")
    namespace, base, *overload = name.split(".")
    copying = ".".join([namespace, f"{base}_copy", *overload])
    return copying if name not in LOWERINGS and op.is_view and copying in LOWERINGS else name


def tensor_op(node: Node) -> Any:
    """The op that a node needs a lowering for, or None if it only handles tuples, sizes or checks."""
    if node.op != "call_function":
        return None
    if is_functionalized(node):
        return node.args[0]
    if isinstance(node.target, OpOverload):
        return None if node.target is torch.ops.aten._assert_tensor_metadata.default else node.target
    return node.target if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def is_functionalized(node: Node) -> bool:
    """Whether a node wraps a custom op that writes into its arguments."""
    return getattr(node.target, "__name__", "") in ("auto_functionalized", "auto_functionalized_v2")
