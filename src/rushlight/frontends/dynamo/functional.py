"""From Dynamo's graph of Python calls to functional graphs of ATen ops.

AOTAutograd does it, and wraps our calls so that changed inputs, aliases and gradients are as in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from rushlight.frontends.export.names import lowering_name
from rushlight.ops import LOWERINGS


def through_autograd(
    module: GraphModule, examples: Sequence[Any], compile_graph: Callable[[GraphModule], Callable[..., Any]]
) -> Any:
    """What Dynamo is to call in the graph's place. A backward graph is compiled when it is first needed."""
    rules = {
        op: rule
        for op, rule in core_aten_decompositions().items()
        if isinstance(op, OpOverload) and lowering_name(op) not in LOWERINGS
    }
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(compile_graph(graph)),
        partition_fn=_partition,
        decompositions=rules,
    )
    # The other backends are ops of one device. The passes fuse this one again.
    with sdpa_kernel(SDPBackend.MATH):
        return backend(module, examples)


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """The backward graph computes again whatever it can, so that the forward one is that of inference.

    What it saved instead would cross to the host on every call, though few callers ever go backward.
    """
    graph = joint.graph
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in graph.nodes)
    changes_inputs = any(isinstance(x, InputMutationAOTOutput) for x in graph.output_node().meta["desc"])
    with config.patch(activation_memory_budget=1.0 if is_random or changes_inputs else 0.0):
        return min_cut_rematerialization_partition(joint, inputs, **options)
