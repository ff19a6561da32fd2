"""Changing an `ExportedProgram`'s graph, on a copy."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Node
from torch.fx.node import map_arg


class Draft:
    """Change `graph`, `inputs` and `constants`, and then call `finish`."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._module = copy.deepcopy(program.graph_module)
        self.graph = self._module.graph
        placeholders = self.graph.find_nodes(op="placeholder")
        self.inputs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self.constants = dict(program.constants)
        self.fake_mode = detect_fake_mode([node.meta.get("val") for node in self.graph.nodes])

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node at the graph's insertion point, with the example value that later stages need."""
        node = self.graph.call_function(op, args, kwargs)
        with self.fake_mode or nullcontext():
            node.meta["val"] = op(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
        return node

    def finish(self) -> ExportedProgram:
        program = self._program
        self._module.recompile()

        def renamed(spec: Any, node: Any) -> Any:
            return replace(spec, arg=replace(spec.arg, name=node.name)) if isinstance(node, Node) else spec

        inputs = [renamed(self.inputs[node], node) for node in self.graph.find_nodes(op="placeholder")]
        outputs = list(map(renamed, program.graph_signature.output_specs, self.graph.output_node().args[0]))
        return ExportedProgram(
            self._module,
            self.graph,
            ExportGraphSignature(inputs, outputs),
            program.state_dict,
            program.range_constraints,
            program.module_call_graph,
            program.example_inputs,
            self.constants,
            verifiers=program.verifiers,
        )
