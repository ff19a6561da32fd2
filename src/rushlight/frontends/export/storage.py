"""Tensors that share memory. Values of the IR have none to share, and PyTorch cannot remove all sharing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.editing import Draft
from rushlight.frontends.export.names import every_node
from rushlight.frontends.export.tensors import held_tensor, mutated_targets


class _Held(NamedTuple):
    """A parameter, a buffer or a constant, and the addresses that it spans."""

    start: int
    stop: int
    tensor: torch.Tensor
    position: int
    spec: Any


def check_strided(node: Node) -> None:
    """An op that counts through a tensor's memory must count through the tensor itself."""
    if "as_strided" in str(node.target):
        source = node.args[0].meta["val"]
        if not (source.is_contiguous() and statically_known_true(source.storage_offset() == 0)):
            raise UnsupportedError(f"{node.target} is applied to a view; clone the tensor contiguously first")


def check_writes(program: ExportedProgram) -> None:
    """PyTorch makes a write functional element by element, which is wrong where several share memory."""
    for node in _written_nodes(program):
        tensor, reach = node.meta["val"], 0
        axes = zip(map(_example, tensor.stride()), map(_example, tensor.shape), strict=True)
        for stride, size in sorted(axes):
            if size > 1 and stride <= reach and _example(tensor.numel()):
                raise UnsupportedError(
                    f"{node.name} is changed in place, but its elements share memory, as they do after "
                    "expand or unfold; clone it first"
                )
            reach += stride * (size - 1)


def _example(size: int | torch.SymInt) -> int:
    """A size that depends on data has none, and counts as large enough for anything."""
    return size if isinstance(size, int) else 1 << 20 if size.node.hint is None else int(size.node.hint)


def written_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    """The parameters, buffers and constants that a call changes."""
    return [held.tensor for group in _written_groups(program) for held in group]


def with_own_buffers(program: ExportedProgram, assigned: Collection[str] = ()) -> ExportedProgram:
    """A program in which all that a call changes is a buffer or a parameter with memory of its own.

    Tensors that overlap become views of one new buffer, as does a plain attribute changed in place.
    `assigned` names the buffers to which the module assigns new tensors, which the export shows as changes.
    """
    groups = list(_written_groups(program))
    storages = [_storage(held.tensor) for group in groups for held in group]
    groups = [
        group
        for group in groups
        if group[0].spec.kind is InputKind.CONSTANT_TENSOR or storages.count(_storage(group[0].tensor)) > 1
    ]
    if not groups:
        return program
    draft = Draft(program)
    nodes = list(draft.inputs)
    for group in groups:
        names = [held.spec.target for held in group]
        if len({held.tensor.dtype for held in group}) > 1 or (names[1:] and set(names) & set(assigned)):
            raise UnsupportedError(
                f"{' and '.join(names)} share memory in a way that cannot be followed; clone one of them"
            )
        _join(draft, group, [nodes[held.position] for held in group])
    return draft.finish()


def _join(draft: Draft, group: Sequence[_Held], nodes: Sequence[Node]) -> None:
    first, width = group[0], group[0].tensor.element_size()
    is_one = len({(held.start, held.tensor.shape, held.tensor.stride()) for held in group}) == 1
    count = (max(held.stop for held in group) - first.start) // width
    whole = first.tensor.detach() if is_one else first.tensor.detach().as_strided((count,), (1,))
    target = f"state_{nodes[0].name}"
    is_plain = whole.is_contiguous() and not whole.storage_offset()  # Other methods know it by its memory.
    draft.constants[target] = whole if is_plain else whole.clone(memory_format=torch.contiguous_format)
    with draft.graph.inserting_before(next(iter(draft.graph.nodes))):
        buffer = draft.graph.placeholder(f"b_{target}")
    buffer.meta["val"] = draft.fake_mode.from_tensor(draft.constants[target], static_shapes=True)
    draft.inputs[buffer] = InputSpec(InputKind.BUFFER, TensorArgument(buffer.name), target, persistent=False)
    for held, node in zip(group, nodes, strict=True):
        layout = list(held.tensor.shape), list(held.tensor.stride()), (held.start - first.start) // width
        with draft.graph.inserting_before(next(x for x in draft.graph.nodes if x.op != "placeholder")):
            view = buffer if is_one else draft.call(torch.ops.aten.as_strided.default, buffer, *layout)
        node.replace_all_uses_with(view)
        draft.graph.erase_node(node)


def _written_groups(program: ExportedProgram) -> Iterator[list[_Held]]:
    """The held tensors on each storage that is written, grouped by overlap."""
    written = {_storage(node.meta["val"]) for node in _written_nodes(program)}
    placeholders, targets = program.graph.find_nodes(op="placeholder"), mutated_targets(program)
    tensors, storages = [], set()
    for position, spec in enumerate(program.graph_signature.input_specs):
        tensor = held_tensor(program, spec.target)
        if has_memory(tensor):
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            reach = 1 + sum((size - 1) * step for size, step in axes)
            start = tensor.data_ptr()
            tensors.append(_Held(start, start + reach * tensor.element_size(), tensor, position, spec))
            if spec.target in targets or _storage(placeholders[position].meta["val"]) in written:
                storages.add(_storage(tensor))
    group: list[_Held] = []
    for held in sorted((x for x in tensors if _storage(x.tensor) in storages), key=lambda x: x.start):
        if group and held.start >= max(other.stop for other in group):
            yield group
            group = []
        group.append(held)
    if group:
        yield group


def _written_nodes(program: ExportedProgram) -> Iterator[Node]:
    """The operands that ops change in place, in the graph and in its `no_grad` or `autocast` blocks."""
    for node in every_node(program):
        formals = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else ()
        for position, formal in enumerate(formals):
            if formal.alias_info and formal.alias_info.is_write:
                given = node.args[position] if position < len(node.args) else node.kwargs.get(formal.name)
                yield from (_unconverted(x) for x in pytree.tree_leaves(given) if isinstance(x, Node))


def _unconverted(node: Node) -> Node:
    """A `.to` that changes nothing returns its operand, though its example has memory of its own."""
    while getattr(node.target, "overloadpacket", None) is torch.ops.aten.to:
        if node.meta["val"].dtype != node.args[0].meta["val"].dtype:
            break
        node = node.args[0]
    return node


def has_memory(tensor: Any) -> bool:
    """Not so a sparse, an empty or a meta tensor, nor a subclass that only wraps others, as torchao's do."""
    is_plain = isinstance(tensor, torch.Tensor) and not is_traceable_wrapper_subclass(tensor)
    return is_plain and tensor.layout == torch.strided and tensor.data_ptr() != 0


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
