"""Drives ExecuTorch's stock exporter around its traps. Importing this module imports executorch."""

from __future__ import annotations

import logging
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.names import is_functionalized


@contextmanager
def _replacing(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute for a while. It is for what ExecuTorch offers no other way to mend."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


# These imports would turn on INFO for the whole process.
with _replacing(logging.getLogger(), "level", logging.getLogger().level):
    from executorch import exir
    from executorch.backends.transforms.utils import create_constant_placeholder
    from executorch.backends.vulkan import utils, vulkan_preprocess
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.xnnpack._passes import fuse_batch_norm
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

_exporting = threading.RLock()


def write_pte(
    program: ExportedProgram, options: Mapping[str, Any] | None, methods: Mapping[str, Any] | None = None
) -> bytes:
    """`options` are the Vulkan partitioner's, or None to delegate nothing. `methods` are constant ones."""
    try:
        with mended_exporter():
            edge = exir.to_edge_transform_and_lower(
                program,
                partitioner=[] if options is None else [Partitioner(dict(options))],
                constant_methods=methods or None,
                compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
            )
            # A mutable buffer loses its starting value unless its name matches a pattern, as all do this.
            config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["b_"])])
            return bytes(edge.to_executorch(config).buffer)
    except Exception as error:
        raise UnsupportedError(f"ExecuTorch cannot export it: {_root_cause(error)}") from error


@contextmanager
def mended_exporter() -> Iterator[None]:
    """The Vulkan backend takes no graph builder or pass from its caller, so two names are replaced."""
    with (
        _exporting,
        torch.no_grad(),  # Or its passes would differentiate branches and loops, and fail to.
        warnings.catch_warnings(action="ignore"),  # They concern the exporter's own use of torch.
        _replacing(vulkan_preprocess, "VkGraphBuilder", _Builder),
        _replacing(fuse_batch_norm, "create_constant_placeholder", _create_renamed),
    ):
        yield


class Partitioner(VulkanPartitioner):  # type: ignore[misc]
    """Keeps outside the delegates what the backend would get wrong within one."""

    def partition(self, exported_program: ExportedProgram) -> Any:
        result = super().partition(exported_program)
        signature = exported_program.graph_signature
        parts: defaultdict[str | None, list[Node]] = defaultdict(list)
        for node in exported_program.graph.nodes:
            # The file links a mutated buffer to its new value only outside. A cache's op names its buffer.
            is_mutated = signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values()
            if is_mutated and not any(map(is_functionalized, node.users)):
                node.meta.pop("delegation_tag", None)
            parts[node.meta.get("delegation_tag")].append(node)
        for tag, nodes in parts.items():
            if tag is not None and not _passes_tensors(nodes):
                del result.partition_tags[tag]
                for node in nodes:
                    del node.meta["delegation_tag"]
        return result


def _passes_tensors(part: Sequence[Node]) -> bool:
    """Whether a delegate would take a tensor and give one. The backend's passes fail on any other."""
    ops = {node for node in part if node.op != "placeholder"}
    taken = [x for node in ops for x in node.all_input_nodes if x not in ops]
    given = [node for node in ops if not ops.issuperset(node.users)]

    def is_tensor(node: Node) -> bool:
        example = node.meta.get("val")
        return isinstance(example, torch.Tensor) and getattr(example, "constant", None) is None

    return any(map(is_tensor, taken)) and any(map(is_tensor, given))


class _Builder(vulkan_preprocess.VkGraphBuilder):  # type: ignore[misc]
    """Before 1.6, a delegate leaves out the unused inputs and repeated outputs that its call still passes."""

    def process_placeholder_node(self, node: Node) -> None:
        super().process_placeholder_node(node)
        if node not in self.node_to_value_ids and not utils.is_param_node(self.program, node):
            self.input_ids.append(self.create_node_value(node))

    def process_output_node(self, node: Node) -> None:
        super().process_output_node(node)
        results = [x for x in node.args[0] if not utils.is_mutable_buffer_node(x, self.program)]
        self.output_ids = [self.node_to_value_ids[result] for result in results]

    def build_graph(self) -> Any:
        """Python's JSON says `-Infinity`, as every attention mask holds, where `flatc` reads only "-inf"."""
        graph = super().build_graph()
        for value in (entry.value for entry in graph.values):
            if hasattr(value, "double_val"):
                value.double_val = _spelled(value.double_val)
            elif type(value).__name__ == "DoubleList":
                value.items = list(map(_spelled, value.items))
        return graph


def _spelled(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


def _create_renamed(*args: Any, name: str, **kwargs: Any) -> Any:
    """The weights of a bare `Sequential` have names that start with a digit, which no node's may."""
    return create_constant_placeholder(*args, name=f"layer_{name}" if name[:1].isdigit() else name, **kwargs)


def _root_cause(error: BaseException) -> str:
    """Its first paragraph: the rest can be pages of stack traces."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}".partition("\n\n")[0]
