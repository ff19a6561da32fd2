"""The branches and loops that a `.pte` spells as jumps. Only the exporter's own patterns are understood."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from rushlight.core.errors import UnsupportedError
from rushlight.formats.records import Call

DEEPEST = 16
_COPY, _STACK = "aten::copy_.", "executorch_prim::et_copy_index.tensor"

T = TypeVar("T")


@dataclass(frozen=True)
class Jump:
    """To an instruction, if a value is false."""

    condition: int
    destination: int


@dataclass(frozen=True)
class Move:
    source: int
    target: int


@dataclass(frozen=True)
class Block(Generic[T]):
    calls: list[T]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Branch(Generic[T]):
    """`torch.cond`. Its results are those of one of its blocks."""

    condition: int
    blocks: tuple[Block[T], Block[T]]
    results: tuple[int, ...]

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.condition, *self.blocks[0].results, *self.blocks[1].results, *self.results


@dataclass(frozen=True)
class Loop(Generic[T]):
    """`scan` or `map`. The first results are carried, and start as `initial`. The others are stacked."""

    count: int
    counter: int
    initial: tuple[int, ...]
    blocks: tuple[Block[T]]
    results: tuple[int, ...]

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.count, self.counter, *self.initial, *self.blocks[0].results, *self.results


def every_call(calls: Sequence[Any]) -> Iterator[Any]:
    """Those within branches and loops too."""
    for call in calls:
        yield call
        for block in call.blocks if isinstance(call, Branch | Loop) else ():
            yield from every_call(block.calls)


def structured(instructions: Sequence[Any], values: Sequence[object]) -> list[Any]:
    """Calls, branches and loops in place of jumps and moves. An instruction that is None does nothing."""
    return _Parser(instructions, values).parse(0, len(instructions), 0)


class _Parser:
    def __init__(self, instructions: Sequence[Any], values: Sequence[object]) -> None:
        self._instructions = instructions
        self._falsehoods = {position for position, value in enumerate(values) if value is False}
        self._loop_ends = {
            jump.destination: position
            for position, jump in enumerate(instructions)
            if isinstance(jump, Jump) and jump.destination <= position
        }

    def parse(self, position: int, stop: int, depth: int) -> list[Any]:
        """Within a block, moves are left for the caller."""
        if depth > DEEPEST:
            raise UnsupportedError(f"its branches and loops nest more than {DEEPEST} deep")
        calls: list[Any] = []
        while position < stop:
            instruction = self._instructions[position]
            if position in self._loop_ends:
                position = self._loop(position, stop, depth, calls)
            elif isinstance(instruction, Jump):
                position = self._branch(position, stop, depth, calls)
            else:
                calls += [] if instruction is None else [instruction]
                position += 1
        return calls if depth else _without_moves(calls)

    def _branch(self, start: int, stop: int, depth: int, calls: list[Any]) -> int:
        """A jump over the first block, which ends in a jump over the second."""
        test = self._instructions[start]
        middle = test.destination
        over = self._instructions[middle - 1] if start + 1 < middle <= stop else None
        if not (
            isinstance(over, Jump)
            and over.condition in self._falsehoods
            and middle <= over.destination <= stop
        ):
            _refuse()
        blocks, targets = [], []
        for first, last in ((start + 1, middle - 1), (middle, over.destination)):
            inner = self.parse(first, last, depth + 1)
            moves = _take_last(inner, Move)
            blocks.append(Block(_without_moves(inner), tuple(move.source for move in moves)))
            targets.append(tuple(move.target for move in moves))
        if targets[0] != targets[1]:
            _refuse()
        calls.append(Branch(test.condition, (blocks[0], blocks[1]), targets[0]))
        return over.destination

    def _loop(self, start: int, stop: int, depth: int, calls: list[Any]) -> int:
        """Copies of the carried values, the body, then: count, compare, jump back, and reset the counter."""
        end = self._loop_ends.pop(start)
        match self._instructions[end - 2 : end + 2] if start <= end - 2 and end + 2 <= stop else None:
            case [
                Call("executorch_prim::add.Scalar", (counter, _, counted)),
                Call("executorch_prim::eq.Scalar", (compared, count, done)),
                Jump(condition),
                Call("executorch_prim::sub.Scalar"),
            ] if counter == counted == compared and condition == done:
                body = self.parse(start, end - 2, depth + 1)
            case _:
                _refuse()
        first = _take_last(calls, _COPY)
        stacked = _take_last(body, _STACK)
        carried = _take_last(body, _COPY)
        if [call.arguments[0] for call in first] != [call.arguments[0] for call in carried]:
            _refuse()
        block = Block(_without_moves(body), tuple(call.arguments[1] for call in carried + stacked))
        results = tuple(call.arguments[0] for call in carried + stacked)
        calls.append(Loop(count, counter, tuple(call.arguments[1] for call in first), (block,), results))
        return end + 2


def _take_last(calls: list[Any], kind: str | type[Move]) -> list[Any]:
    """Remove and return the moves, or the calls of one op, with which a list ends."""

    def matches(call: Any) -> bool:
        if isinstance(kind, str):
            return isinstance(call, Call) and call.name == kind and len(call.arguments) > 1
        return isinstance(call, kind)

    taken = []
    while calls and matches(calls[-1]):
        taken.append(calls.pop())
    return taken[::-1]


def _without_moves(calls: list[Any]) -> list[Any]:
    if any(isinstance(call, Move) for call in calls):
        _refuse()
    return calls


def _refuse() -> NoReturn:
    raise UnsupportedError(
        "its control flow is not that of torch.cond, scan or map, as ExecuTorch exports them"
    )
