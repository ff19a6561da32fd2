"""What the compiler asks of a kernel generator, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rushlight.core.dtypes import DType
from rushlight.core.expr import Shape, Size
from rushlight.ir.graph import Node, Primitive, Type, Value
from rushlight.kernels.tuning import Tuning, tuning_of
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Shader
from rushlight.plan.storage import Storage, storage_of


@dataclass(frozen=True)
class Stored(Primitive):
    """A tensor in a buffer. A numbered slot belongs to the step, and a named one is a route's own scratch."""

    slot: int | str
    shape: Shape
    dtype: DType
    storage: Storage

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, self.dtype)


FAULT = Stored("fault", (4,), DType.I32, Storage.I32)


@dataclass(frozen=True)
class Task:
    """One step, cut out of its graph: `node`'s operands, and its epilogue, rest on `Stored` leaves alone."""

    node: Node
    results: tuple[Value, ...]
    """What to store: the node's outputs, or elementwise functions of them."""
    targets: tuple[Stored, ...]
    profile: Profile
    symbols: Mapping[str, int]
    """Where each of the method's symbols stands in the uniform buffer."""

    @property
    def tuning(self) -> Tuning:
        return tuning_of(self.profile)

    def staged(self, value: Value, name: str) -> tuple[Task, Value]:
        """A task that computes `value` into scratch, and the stored result for a later dispatch to read."""
        target = scratch(name, value.shape, value.dtype)
        return replace(self, node=value.node, results=value.node.outputs, targets=(target,)), target()


def scratch(name: str, shape: Sequence[Size], dtype: DType = DType.F32) -> Stored:
    return Stored(name, tuple(shape), dtype, storage_of(dtype))


@dataclass(frozen=True)
class Launch:
    """One dispatch. Workgroups are counted in one dimension; the compiler folds a count that is too large."""

    shader: Shader
    bindings: tuple[Stored, ...]
    groups: Size
    flops: Size
    traffic: Size


@dataclass(frozen=True)
class Route:
    """One way to run a task, for calls in which `when` is not negative."""

    name: str
    build: Callable[[], Iterable[Launch]]
    """Called only if some call could take this route."""
    when: Size = 0


@dataclass(frozen=True)
class Declined:
    name: str
    reason: str


def at_most(size: Size, limit: Size) -> Size:
    """The route condition `size <= limit`."""
    return limit - size
