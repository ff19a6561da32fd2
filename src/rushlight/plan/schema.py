"""The plan's records. A `Register` is a place in the method's integer program.

Bundles store these records field by field, so their names and meanings are part of the stored format.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from rushlight.core.dtypes import Array, DType
from rushlight.plan.integers import Instruction
from rushlight.plan.profile import Profile
from rushlight.plan.storage import Storage

Register: TypeAlias = int

ReadPieces: TypeAlias = Callable[[], Sequence[Array]]
"""Gives a buffer's encoded bytes, as one or more pieces of whole words."""

Weights: TypeAlias = Mapping[str, ReadPieces]
"""By buffer key. They do not depend on the profile."""

# A kernel reports a fault by writing 1 to its word of the fault buffer.
FAULTS = {
    "index": "an index is out of range",
    "overflow": "an int64 result is outside the device's 32-bit range",
    "division": "an integer is divided by zero",
    "cache": 'a key or value is too large for an f16 cache; load the model with kv_cache="f32"',
    "assertion": "the inputs break one of the model's assertions, as a bad class or a singular matrix does",
}


class Role(StrEnum):
    CONSTANT = "constant"
    STATE = "state"
    INPUT = "input"
    SCRATCH = "scratch"
    FAULT = "fault"


@dataclass(frozen=True)
class Buffer:
    role: Role
    size: int
    key: str | None = None
    """Names the weights that it starts with. Without a key it starts as zeros."""


@dataclass(frozen=True)
class Shader:
    """Binding 0 is the call's symbols, a uniform array of `vec4<i32>`. Storage bindings follow from 1."""

    kernel: str
    source: str
    threads: int
    """The value of the source's `override THREADS`, its workgroup size."""
    writes: tuple[bool, ...]
    """For each storage binding, whether it is `read_write`."""


@dataclass(frozen=True)
class Dispatch:
    shader: int
    buffers: tuple[int, ...]
    grid: tuple[Register, Register]
    flops: Register
    """The cost by which long work is cut into several submissions."""
    traffic: Register
    """The bytes that it must read and write at the least."""


@dataclass(frozen=True)
class Route:
    """The dispatches `start` up to `stop`, if `when` is not negative. None means always."""

    name: str
    when: Register | None
    start: int
    stop: int


@dataclass(frozen=True)
class Step:
    """Alternatives with the same operands and results. The first that applies runs; the last always does."""

    op: str
    routes: tuple[Route, ...]
    serves: tuple[int, ...] | None
    """The outputs that need this step, or None if the state does, so that it always runs."""
    declined: tuple[tuple[str, str], ...] = ()
    """Routes that were left out, each with its reason."""


@dataclass(frozen=True)
class Symbol:
    """A number in `low..high`: the size of an input's `axis`, or else its `element` in row-major order.

    One with no input starts at `low`, and the method's flow changes it.
    """

    input: int | None
    axis: int | None
    element: int | None
    low: int
    high: int
    is_capacity: bool = False
    """Whether `high` is only the room that was planned, and no bound of the model's."""


@dataclass(frozen=True)
class Guard:
    """A call is refused unless `left <= right`. The message shows them as `{left}` and `{right}`."""

    left: Register
    right: Register
    message: str


@dataclass(frozen=True)
class Run:
    """Start the steps from `start` up to `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class Read:
    """Wait for the device, and give a symbol the int32 with which a buffer begins."""

    symbol: int
    buffer: int


@dataclass(frozen=True)
class Skip:
    """Go on at a later command, `unless` a register is positive."""

    unless: Register
    to: int


@dataclass(frozen=True)
class Loop:
    """If `when` is positive, add 1 to the symbol `counter` and go `back`. Otherwise set it to 0."""

    when: Register
    back: int
    counter: int


Command: TypeAlias = Run | Read | Guard | Skip | Loop


@dataclass(frozen=True)
class Port:
    """A tensor that goes in or comes out."""

    dtype: DType
    storage: Storage
    shape: tuple[Register, ...]
    largest: tuple[int, ...]
    buffer: int
    below: int | None = None
    """For an input that indexes a table: the table's length, which the host checks before the call."""
    name: str | None = None
    """For an input that the model names: its keyword."""


@dataclass(frozen=True)
class Literal:
    """An output that is the same on every call: None, a number, a string or a list of those."""

    value: Any


@dataclass(frozen=True)
class Method:
    symbols: tuple[Symbol, ...]
    program: tuple[Instruction, ...]
    guards: tuple[Guard, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port | Literal, ...]
    dispatches: tuple[Dispatch, ...]
    steps: tuple[Step, ...]
    fault: int | None
    """The fault buffer, if any kernel of this method can raise one."""
    flow: tuple[Command, ...] = ()
    """What a call does, if that is not simply every step once. Registers follow each change of a symbol."""


@dataclass(frozen=True)
class Plan:
    profile: Profile
    buffers: tuple[Buffer, ...]
    shaders: tuple[Shader, ...]
    methods: Mapping[str, Method]
    faults: tuple[str, ...] = tuple(FAULTS.values())
    """The message for each word of a fault buffer."""
    random_key: int | None = None
    """The state buffer whose first two words decide all random numbers, if any are drawn."""

    @property
    def format_version(self) -> int:
        """The earliest bundle format that can hold it."""
        ports = [p for m in self.methods.values() for p in (*m.inputs, *m.outputs) if isinstance(p, Port)]
        has_flow = any(method.flow for method in self.methods.values())
        return 2 if has_flow or any(port.dtype.is_complex for port in ports) else 1

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers)

    @property
    def weight_bytes(self) -> int:
        """The size of the buffers that loading fills."""
        return sum(buffer.size for buffer in self.buffers if buffer.key is not None)


Planner: TypeAlias = Callable[[Profile], tuple[Plan, Weights]]
