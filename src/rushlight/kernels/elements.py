"""WGSL that computes one element of a value on demand, through any chain of inlined primitives.

Positions are integer expressions, so views fold away by algebra. Wide loads follow from that too:
elements whose positions differ only by a small constant ask for the same words, which are loaded once.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Atom, Expr, Size, Symbol
from rushlight.ir.elementwise import Map, is_widening
from rushlight.ir.graph import Value
from rushlight.ir.leaves import Fill, Iota
from rushlight.ir.matmul import DequantizeBlocks, DequantizeGroups
from rushlight.ir.movement import Concat, Pad, Take
from rushlight.ir.views import View, dense_strides
from rushlight.kernels import scalars
from rushlight.kernels.bindings import Bindings, aligned_words, unpack
from rushlight.kernels.blocks import Blocks, field_type
from rushlight.kernels.task import Stored
from rushlight.plan.storage import Storage
from rushlight.quant import BLOCK, Plane

_LONGEST_POSITION = 1000
_CALLS = {
    "quotient": "i32(u32({0}) / u32({1}))",
    "floordiv": "floor_divide({0}, {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
}


def spell(size: Size, symbols: Mapping[str, int], bind: Callable[[str], str] = str) -> str:
    """A size in WGSL. A name that is not among the method's `symbols` is a local variable."""

    def atom(x: Atom) -> str:
        if not isinstance(x, Symbol):
            return bind(_CALLS[x.op].format(spell(x.a, symbols, bind), spell(x.b, symbols, bind)))
        return "sizes[{}][{}]".format(*divmod(symbols[x.name], 4)) if x.name in symbols else x.name

    if isinstance(size, int):
        return str(size) if size >= 0 else f"({size})"
    parts = [
        " * ".join([*map(atom, monomial), *([] if factor == 1 and monomial else [spell(factor, symbols)])])
        for monomial, factor in size.terms
    ]
    return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(parts)})"


def unravel(position: Size, shape: Sequence[Size]) -> list[Size]:
    coordinates = []
    for size in reversed(shape[1:]):
        outer = expr.quotient(position, size)
        coordinates.append(position - outer * size)
        position = outer
    return [position, *reversed(coordinates)][: len(shape)]


def ravel(coordinates: Sequence[Size], strides: Sequence[Size]) -> Size:
    return sum(c * stride for c, stride in zip(coordinates, strides, strict=True))


def _steps(value: Value) -> list[list[int]] | None:
    """How far each axis of a view moves along each axis of its operand, if no move carries into the next."""
    view, shape = value.op, value.inputs[0].shape
    assert isinstance(view, View)
    steps = [[0] * value.rank for _ in shape]
    for axis, stride in enumerate(view.strides):
        counts = (expr.exact_quotient(stride, unit) for unit in dense_strides(shape))
        if stride != 0:
            found = next(((i, n) for i, n in enumerate(counts) if isinstance(n, int) and n > 0), None)
            if found is None:
                return None
            steps[found[0]][axis] = found[1]
    ends = (ravel([size - 1 for size in view.shape], along) for along in steps)
    fits = all(expr.provably_le(end + 1, size) for end, size in zip(ends, shape, strict=True))
    return steps if fits and view.offset == 0 else None


class Field(NamedTuple):
    """A field of a block, in two stages. The first waits for no load, so it can run ahead."""

    type: str
    loaded: str
    opened: str
    """The field itself, with `{0}` for what was loaded."""


class Body:
    """The statements of one WGSL function."""

    def __init__(self, bindings: Bindings, symbols: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._bindings = bindings
        self._symbols = symbols
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._names = (f"t{number}" for number in itertools.count())

    def let(self, text: str) -> str:
        """A name for an expression. It also keeps literals from being checked as constant expressions."""
        if text not in self._known:
            self._known[text] = next(self._names)
            self.lines.append(f"let {self._known[text]} = {text};")
        return self._known[text]

    def size(self, size: Size) -> str:
        return spell(size, self._symbols, self.let)

    def assume(self, value: Value, position: Size, name: str) -> None:
        """Take an element as given: this is how a kernel's result enters its epilogue."""
        self._known[value, position] = name

    def element(self, value: Value, position: Size) -> str:
        """The name of `value`'s element at a row-major position, which must be within bounds."""
        if (value, position) not in self._known:
            self._known[value, position] = self._compute(value, position)
        return self._known[value, position]

    def block(self, blocks: Blocks, position: Size) -> str:
        """The name of a quantised matrix's block, counted in row-major order, as its format's struct."""
        fields = [field.opened.format(self.let(field.loaded)) for field in self.fields(blocks, position)]
        return self.let(f"{blocks.format.name}_block({', '.join(fields)})")

    def fields(self, blocks: Blocks, position: Size) -> list[Field]:
        """One for each plane of that block."""
        self._bindings.formats[blocks.format.name] = blocks.format
        planes = zip(blocks.format.planes, blocks.planes, strict=True)
        return [self._field(plane, value, expr.quotient(position, plane.blocks)) for plane, value in planes]

    def _field(self, plane: Plane, value: Value, item: Size) -> Field:
        kind, stored = field_type(plane), value.op
        if plane.words:
            assert isinstance(stored, Stored)
            loads, load = -(-plane.words // 4), self._bindings.loader(stored, min(plane.words, 4))
            parts = [f"{load}({self.size(item * loads + i)})" for i in range(loads)]
        elif isinstance(stored, Stored) and 32 % (bits := plane.count * stored.storage.bits) == 0:
            number = expr.quotient(item, 32 // bits)
            word = f"{self._bindings.loader(stored, 1)}({self.size(number)})"
            shift = self.size((item - number * (32 // bits)) * bits)
            shifts = (f"({{0}}.y + {i * stored.storage.bits}u)" for i in range(plane.count))
            parts = [unpack(stored.storage, "{0}.x", each) for each in shifts]
            return Field("vec2u", f"vec2u({word}, u32({shift}))", f"{kind}({', '.join(parts)})")
        else:
            parts = [self.element(value, item * plane.count + i) for i in range(plane.count)]
        return Field(kind, f"{kind}({', '.join(parts)})", "{0}")

    def stored_halves(self, value: Value, position: Size) -> str | None:
        """The `vec4u` that holds eight elements from `position` on, if they are stored together as f16."""
        positions = [position + i for i in range(8)]
        while isinstance(value.op, View) or is_widening(value):
            if isinstance(value.op, View):
                positions = [self._through(value.op, each) for each in positions]
            value = value.inputs[0]
        first = positions[0]
        is_run = expr.divides(8, first) and positions == [first + i for i in range(8)]
        if is_run and isinstance(value.op, Stored) and value.op.storage is Storage.F16:
            return f"{self._bindings.loader(value.op, 4)}({self.size(first // 8)})"
        return None

    def _through(self, view: View, position: Size) -> Size:
        """The position in a view's operand."""
        return view.offset + (
            position if view.is_dense else ravel(self._unravel(position, view.shape), view.strides)
        )

    def _compute(self, value: Value, position: Size) -> str:
        match op := value.op:
            case Stored():
                loaded = self._load(op, position)
                return self.let(f"{loaded} != 0") if op.dtype is DType.BOOL else loaded
            case Fill():
                if isinstance(op.value, Expr):
                    return self.let(scalars.cast(DType.I32, op.dtype).format(self.size(op.value)))
                return self.let(scalars.literal(op.value, op.dtype))
            case Iota():
                return self.let(f"i32({self.size(position)})")
            case Map():
                return self.let(scalars.apply(value.node, lambda x: self.element(x, position)))
            case View() if isinstance(pad := value.inputs[0].op, Pad) and (steps := _steps(value)):
                # Straight to the padded tensor's coordinates, which saves a convolution its divisions.
                own = self._unravel(position, op.shape)
                return self._pad(pad, value.inputs[0], [ravel(own, along) for along in steps])
            case View():
                return self.element(value.inputs[0], self._through(op, position))
            case DequantizeBlocks():
                block, quad = expr.quotient(position, BLOCK), expr.quotient(position, 4)
                stored = self.block(Blocks(op.format, value.inputs), block)
                weights = self.let(f"{op.format.name}_weights({stored}, u32({self.size(quad - 8 * block)}))")
                return self.let(f"{weights}[{self.size(position - 4 * quad)}]")
            case DequantizeGroups():
                row, column = unravel(position, value.shape)
                codes, scales = value.inputs
                scale = self._at(scales, [row, self._group(position, row, column, op.group, value.shape[1])])
                return self.let(f"f32({self.element(codes, position)}) * {scale}")
            case Take():
                return self._take(op, value, position)
            case Pad():
                return self._pad(op, value, self._unravel(position, value.shape))
            case Concat():
                return self._concat(op, value, position)
        raise AssertionError(f"{op} cannot be inlined")

    def _at(self, value: Value, coordinates: Sequence[Size]) -> str:
        return self.element(value, ravel(coordinates, dense_strides(value.shape)))

    def _unravel(self, position: Size, shape: Sequence[Size]) -> list[Size]:
        # Every coordinate repeats the position, so a chain of views would lengthen it exponentially.
        if len(repr(position)) > _LONGEST_POSITION:
            position = self._local(self.size(position), expr.product(shape))
        return unravel(position, shape)

    def _local(self, text: str, size: Size) -> Size:
        """A computed coordinate, known to be within `size`."""
        return expr.index(self.let(text), size)

    @staticmethod
    def _group(position: Size, row: Size, column: Size, group: int, width: Size) -> Size:
        if expr.divides(group, width):  # Then the row cancels, and neighbours share one expression.
            return expr.quotient(position, group) - row * (width // group)
        return expr.quotient(column, group)

    def _load(self, stored: Stored, position: Size) -> str:
        storage = stored.storage
        per_word = 32 // storage.bits
        if words := aligned_words(storage, position):
            place = expr.constant_part(position) % (words * per_word)
            run = self.size((position - place) // (words * per_word))
            loaded = self.let(f"{self._bindings.loader(stored, words)}({run})")
            word = loaded if words == 1 else f"{loaded}[{place // per_word}]"
            return self.let(unpack(storage, word, f"{place % per_word * storage.bits}u"))
        number = expr.quotient(position, per_word)
        word = self.let(f"{self._bindings.loader(stored, 1)}({self.size(number)})")
        shift = self.let(f"u32({self.size(position - number * per_word)}) * {storage.bits}u")
        return self.let(unpack(storage, word, shift))

    def _take(self, op: Take, value: Value, position: Size) -> str:
        table, positions = value.inputs
        width = expr.product(table.shape[1:])
        which, within = self._unravel(position, (positions.numel, width))
        row = self.element(positions, which)
        if op.checked:
            row = self.let(f"checked_index({row}, {self.size(table.shape[0])})")
        return self.element(table, expr.index(row, table.shape[0]) * width + within)

    def _pad(self, op: Pad, value: Value, padded: Sequence[Size]) -> str:
        x, filler = value.inputs
        inside, coordinates = [], []
        for axis, coordinate in enumerate(padded):
            size, step = x.shape[axis], op.spacing[axis]
            if (op.before[axis], op.after[axis], step) != (0, 0, 1):
                shifted = self.let(self.size(coordinate - op.before[axis]))
                last = self.size(expr.maximum(size - 1, 0))  # As a u32, a negative place is beyond it too.
                coordinate = self._local(f"i32(min(u32({shifted}) / {step}u, u32({last})))", size)
                inside.append(f"({self.size(coordinate * step)} == {shifted})")
                if expr.bounds(size)[0] == 0:
                    inside.append(f"({self.size(size)} > 0)")
            coordinates.append(coordinate)
        element = self._at(x, coordinates)
        return self.let(f"select({self.element(filler, 0)}, {element}, {' & '.join(inside)})")

    def _concat(self, op: Concat, value: Value, position: Size) -> str:
        coordinates = self._unravel(position, value.shape)
        along, name = coordinates[op.axis], next(self._names)
        self.lines.append(f"var {name} = {scalars.literal(0, value.dtype)};")
        for part in value.inputs:
            size = part.shape[op.axis]
            # A constant position beyond a part would fail validation, even in a branch that is never taken.
            if isinstance(along, Expr) or 0 <= along < expr.upper(size):
                shifted = self.let(self.size(along))
                with self._block(f"if (u32({shifted}) < u32({self.size(size)}))"):
                    coordinates[op.axis] = expr.index(shifted, size) if isinstance(along, Expr) else along
                    self.lines.append(f"{name} = {self._at(part, coordinates)};")
            along = along - size
        return name

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.lines.append(header + " {")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append("}")
