"""From what a user passes to a program that can be traced, with every check made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.frontends.export.assumptions import refuse_hidden_state, sizes_that_cannot_be_one
from rushlight.frontends.export.capture import capture_with_changes
from rushlight.frontends.export.ceilings import Place, capacity_in, with_ceilings
from rushlight.frontends.export.decompose import decompose
from rushlight.frontends.export.eager import Eager
from rushlight.frontends.export.names import every_node
from rushlight.frontends.export.sharing import Sharing
from rushlight.frontends.export.signature import Signature
from rushlight.frontends.export.storage import check_strided, check_writes, with_own_buffers, written_tensors
from rushlight.frontends.export.tracer import trace_program


class Prepared:
    """`compile`, `verify` and `export_pte` all start from this, so that they refuse the same things."""

    def __init__(
        self, module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
    ) -> None:
        program, changed = capture_with_changes(module, args, kwargs, dynamic_shapes)
        for node in program.graph.nodes:
            check_strided(node)
        check_writes(program)
        self._module = module
        self._examples = program.example_inputs
        self.written = written_tensors(program)
        self.eager = Eager(module, self.written)
        buffers = [
            path.removeprefix("self.").replace("_buffers.", "") for path in changed if "._buffers." in path
        ]
        if attributes := [path for path in changed if "._buffers." not in path]:
            refuse_hidden_state(self.eager, self._examples, attributes)
        self.captured: ExportedProgram = with_own_buffers(program, buffers)

    @cached_property
    def functional(self) -> ExportedProgram:
        """The program with only ops that have a lowering."""
        return decompose(self.captured)

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.functional, self._module)

    @cached_property
    def _never_one(self) -> frozenset[Any]:
        if self.functional is self._module or self._examples is None:
            return frozenset()
        if any(node.target is torch.ops.higher_order.while_loop for node in every_node(self.functional)):
            return frozenset()  # On other inputs than the examples, it might never end.
        return sizes_that_cannot_be_one(self.eager, self.functional, self._examples)

    def trace(
        self,
        cache_dtype: DType,
        probes: Sequence[Node] = (),
        ceilings: Mapping[Place, int] = {},
        sharing: Sharing | None = None,
    ) -> ir.Graph:
        program = with_ceilings(self.functional, ceilings)
        return trace_program(
            program,
            cache_dtype,
            probes,
            self.signature.names,
            self._never_one,
            sharing,
            capacity_in(ceilings),
        )
