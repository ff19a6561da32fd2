"""`.pte` files: ExecuTorch programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats import vk00, xn01
from rushlight.formats.flatbuffer import Table, pick, unpack
from rushlight.formats.jumps import Branch, Jump, Loop, Move, every_call, structured
from rushlight.formats.ptd import look_up, named_segments, read_segments
from rushlight.formats.records import Call, Data, References, Tensor, dtype_of

Delegate: TypeAlias = vk00.Delegate | xn01.Graph

_DTYPES = {
    0: DType.U8,
    1: DType.I8,
    2: DType.I16,
    3: DType.I32,
    4: DType.I64,
    5: DType.F16,
    6: DType.F32,
    7: DType.F64,
    9: DType.C64,
    10: DType.C128,
    11: DType.BOOL,
    15: DType.BF16,
}
_BACKENDS: dict[str, Callable[[str, memoryview, Mapping[str, memoryview]], Delegate]] = {
    "VulkanBackend": vk00.read_delegate,
    "XnnpackBackend": xn01.read_graph,
}
_KERNEL, _DELEGATE, _MOVE, _JUMP, _FREE = range(1, 6)
_EXTERNAL = 1

# A delegate may be called, and a list passed, any number of times for a few bytes each. So the work is
# counted before any of it is done. A 32-layer Llama has about 800 ops.
MOST_OPS = 20_000
BYTES_PER_FURTHER_OP = 1024
_OPERANDS_PER_OP = 16
# Each step of a plan lists the outputs that it serves.
MOST_OUTPUTS = 16_384


@dataclass(frozen=True)
class DelegateCall:
    delegate: Delegate
    arguments: tuple[int, ...]
    """The inputs, then the outputs."""


Instruction: TypeAlias = "Call | DelegateCall | Branch[Instruction] | Loop[Instruction]"


@dataclass(frozen=True)
class Method:
    name: str
    values: list[object]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: list[Instruction]


def read_pte(data: memoryview, external: Mapping[str, memoryview]) -> list[Method]:
    """A program's methods. `external` holds the contents of its `.ptd` files."""
    if bytes(data[4:8]) != b"ET12":
        hint = "; it is a .ptd, which goes in data=[...] or --data" if bytes(data[4:8]) == b"FT01" else ""
        raise FormatError(f"it is not an ExecuTorch .pte file{hint}")
    methods = _Reader(data, external).methods()
    _check_work(methods, MOST_OPS + len(data) // BYTES_PER_FURTHER_OP)
    return methods


def _check_work(methods: Sequence[Method], most: int) -> None:
    if (outputs := max((len(method.outputs) for method in methods), default=0)) > MOST_OUTPUTS:
        raise UnsupportedError(f"a method has {outputs} outputs, and the limit is {MOST_OUTPUTS}; join some")
    operands = 0
    for ops, (values, arguments) in enumerate(_uses(methods)):
        for position in arguments:
            value = pick(values, position, "value")
            value = value.items if isinstance(value, References) else value
            operands += len(value) if isinstance(value, tuple | list) else 1
        if ops > most or operands > most * _OPERANDS_PER_OP:
            raise UnsupportedError(
                f"it has more than {most} ops or {most * _OPERANDS_PER_OP} operands, which is the limit for "
                "its size; export the model in parts"
            )


def _uses(methods: Sequence[Method]) -> Iterator[tuple[Sequence[object], tuple[int, ...]]]:
    """The arguments of each call that tracing will make, with the table of values that they index."""
    for method in methods:
        yield method.values, method.inputs + method.outputs
        for call in every_call(method.calls):
            yield method.values, call.arguments
            if isinstance(call, DelegateCall):
                delegate = call.delegate
                yield delegate.values, (*delegate.inputs, *delegate.outputs)
                yield from ((delegate.values, inner.arguments) for inner in delegate.calls)


class _Reader:
    def __init__(self, data: memoryview, external: Mapping[str, memoryview]) -> None:
        self._root = root = Table.root(data)
        base = unpack(data, 24, "Q")[0] if bytes(data[8:12]) == b"eh00" else 0
        self._segments = read_segments(data, base, root.tables(4))
        self._named = {**external, **named_segments(root.tables(7), self._segments)}
        self._inline_delegates = [table.bytes(0) for table in root.tables(3)]
        self._delegates: dict[tuple[str, bool, int], Delegate] = {}
        self._unclaimed = len(data)
        constants = root.table(5)
        self._constants = self._pieces(constants) if constants else []
        self._constants = self._constants or [table.bytes(0) for table in root.tables(2)]
        self._initial_state = [self._pieces(table) for table in root.tables(6)]

    def methods(self) -> list[Method]:
        return [self._method(table) for table in self._root.tables(1)]

    def _pieces(self, table: Table) -> list[memoryview]:
        """Each tensor's place in a shared segment, up to the segment's end. The first is never used."""
        offsets = table.scalars(1, "Q")
        if len(offsets) < 2:
            return []
        segment = pick(self._segments, table.scalar(0, "I"), "segment")
        return [segment[min(offset, len(segment)) :] for offset in offsets]

    def _method(self, table: Table) -> Method:
        name = table.string(0)
        operators = [f"{op.string(0)}.{op.string(1)}" for op in table.tables(6)]
        delegates = [self._delegate(f"{name} delegate {i}", entry) for i, entry in enumerate(table.tables(7))]
        calls: list[Call | DelegateCall | Move | Jump | None] = []
        for instruction in (entry for chain in table.tables(5) for entry in chain.tables(2)):
            kind, body = instruction.union(0)
            if kind == _KERNEL:
                calls.append(Call(pick(operators, body.scalar(0, "i"), "operator"), body.scalars(1, "i")))
            elif kind == _DELEGATE:
                delegate = pick(delegates, body.scalar(0, "i"), "delegate")
                calls.append(DelegateCall(delegate, body.scalars(1, "i")))
            elif kind in (_MOVE, _JUMP):
                calls.append((Move if kind == _MOVE else Jump)(body.scalar(0, "i"), body.scalar(1, "i")))
            elif kind == _FREE:
                calls.append(None)
            else:
                raise FormatError(f"it is damaged or too new: it has an instruction of kind {kind}")
        values = [self._value(*entry.union(0)) for entry in table.tables(2)]
        return Method(name, values, table.scalars(3, "i"), table.scalars(4, "i"), structured(calls, values))

    def _delegate(self, name: str, table: Table) -> Delegate:
        if (backend := table.string(0)) not in _BACKENDS:
            raise UnsupportedError(
                f"it is delegated to {backend[:60]!r}; "
                "export it with VulkanPartitioner, XnnpackPartitioner or no partitioner"
            )
        if (place := table.table(1)) is None:
            raise FormatError("it is damaged: a delegate has no data")
        in_segment, number = bool(place.scalar(0, "b")), place.scalar(1, "I")
        key = backend, in_segment, number
        if key not in self._delegates:  # Identical partitions share a blob.
            blob = pick(self._segments if in_segment else self._inline_delegates, number, "delegate blob")
            self._unclaimed -= len(blob)
            if self._unclaimed < 0:
                raise FormatError("it is damaged: its delegates overlap")
            self._delegates[key] = _BACKENDS[backend](name, blob, self._named)
        if isinstance(delegate := self._delegates[key], xn01.Graph):
            return delegate
        forced = any(spec.string(0) == "force_fp16" and any(spec.bytes(1)[:1]) for spec in table.tables(2))
        return replace(delegate, name=name, forced_fp16=forced)

    def _value(self, tag: int, table: Table) -> object:
        match tag:
            case 1:
                return None
            case 2 | 3 | 4:
                return table.scalar(0, "q?d"[tag - 2])
            case 5:
                return self._tensor(table)
            case 6:
                return table.string(0)
            case 7:
                return References(table.scalars(0, "q"))
            case 8 | 9:
                return list(table.scalars(0, "d?"[tag - 8]))
            case 10 | 11:
                return References(table.scalars(0, "i"))
        raise FormatError(f"it is damaged or too new: it has a value of kind {tag}")

    def _tensor(self, table: Table) -> Tensor:
        number, allocation, extra = table.scalar(5, "I"), table.table(6), table.table(9)
        place = tuple(allocation.scalar(slot, "I") for slot in range(3)) if allocation else None
        name = extra.string(1) if extra else ""
        data = None
        if extra and extra.scalar(2, "b") == _EXTERNAL:
            data = look_up(self._named, name)
        elif number and place:
            segment = extra.scalar(0, "Q") if extra else 0
            pieces = pick(self._initial_state, segment, "state segment")
            data = Data(f"state {segment} {number}", pick(pieces, number, "state"))
        elif number:
            data = Data(f"constant {number}", pick(self._constants, number, "constant"))
        dtype, shape = dtype_of(table.scalar(0, "b"), _DTYPES), table.scalars(2, "i")
        return Tensor(dtype, shape, data, table.scalar(8, "b") != 0, table.scalars(3, "B"), name, place)
