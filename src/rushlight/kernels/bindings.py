"""A shader's storage bindings, and the WGSL that reaches elements in them."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight.core import expr
from rushlight.core.expr import Size
from rushlight.kernels.task import FAULT, Stored
from rushlight.plan.schema import FAULTS
from rushlight.plan.storage import Storage
from rushlight.quant import WeightFormat

WORDS = {1: "u32", 2: "vec2u", 4: "vec4u"}

# An element as f32 or i32, given its word and the place of its lowest bit there.
_UNPACK = {
    Storage.F32: "bitcast<f32>({word})",
    Storage.I32: "bitcast<i32>({word})",
    Storage.F16: "unpack2x16float({word} >> {shift}).x",
    Storage.BF16: "bitcast<f32>(({word} >> {shift}) << 16u)",
    Storage.I8: "((bitcast<i32>({word}) << (24u - {shift})) >> 24u)",
    Storage.U8: "i32(({word} >> {shift}) & 255u)",
    Storage.I4: "(i32(({word} >> {shift}) & 15u) - 8)",
}


def unpack(storage: Storage, word: str, shift: str) -> str:
    return _UNPACK[storage].format(word=word, shift=shift)


def aligned_words(storage: Storage, position: Size) -> int:
    """The most words, up to 4, that hold `position` at a place known now. 0 if even one word does not."""
    moving = position - expr.constant_part(position)
    return next((words for words in (4, 2, 1) if expr.divides(words * 32 // storage.bits, moving)), 0)


class Bindings:
    """Buffers hold words, declared as the widest vector in which the shader reads them."""

    def __init__(self) -> None:
        self.formats: dict[str, WeightFormat] = {}
        """Those of the quantised matrices that the shader reads."""
        self._reads: dict[Stored, set[int]] = {}
        self._raw_reads: dict[Stored, str] = {}
        self._writes: dict[Stored, str] = {}

    @property
    def buffers(self) -> tuple[Stored, ...]:
        return (*self._reads, *self._raw_reads, *self._writes)

    @property
    def writes(self) -> tuple[bool, ...]:
        return (False,) * (len(self._reads) + len(self._raw_reads)) + (True,) * len(self._writes)

    def loader(self, stored: Stored, words: int) -> str:
        """The name of a function from a position, counted in runs of `words`, to those words."""
        self._reads.setdefault(stored, set()).add(words)
        return f"{_name(stored)}_words{words}"

    def readable(self, stored: Stored, element: str) -> str:
        """The name of a `read` array of `element`, for a buffer that has no loader."""
        self._raw_reads[stored] = element
        return _name(stored)

    def writable(self, stored: Stored, element: str) -> str:
        """The name of a `read_write` array of `element`."""
        if self._writes.setdefault(stored, element) != element:
            raise AssertionError(f"{stored} is written as two types")
        return _name(stored)

    def store(self, stored: Stored, position: str, values: Sequence[str]) -> str:
        """A statement that stores one value at `position`, or four at `4 * position`."""
        if stored.storage is not Storage.F16:
            words = WORDS[len(values)]
            bits = ", ".join(f"bitcast<u32>({value})" for value in values)
            return f"{self.writable(stored, words)}[{position}] = {words}({bits});"
        if len(values) == 4:
            return f"{self.writable(stored, 'vec2u')}[{position}] = pack_halves(vec4f({', '.join(values)}));"
        # Another thread may own the word's other half.
        word, shift = f"&{self.writable(stored, 'atomic<u32>')}[{position} / 2]", f"u32({position} & 1) * 16u"
        return (
            f"atomicAnd({word}, ~(0xffffu << ({shift})));\n"
            f"atomicOr({word}, half_bits({values[0]}) << ({shift}));"
        )

    def fault_functions(self) -> str:
        name = self.writable(FAULT, "atomic<u32>")
        return "\n".join(
            f"fn raise_{kind}() {{ atomicStore(&{name}[{word}], 1u); }}" for word, kind in enumerate(FAULTS)
        )

    def declarations(self) -> str:
        lines = []
        for binding, stored in enumerate(self.buffers, start=1):
            name, written = _name(stored), stored in self._writes
            element = (
                self._writes.get(stored) or self._raw_reads.get(stored) or WORDS[max(self._reads[stored])]
            )
            access = "read_write" if written else "read"
            lines.append(f"@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;")
        for stored, widths in self._reads.items():
            lines += [_loader(_name(stored), words, max(widths)) for words in sorted(widths)]
        return "\n".join(lines)


def _name(stored: Stored) -> str:
    return f"buffer_{stored.slot}"


def _loader(name: str, words: int, declared: int) -> str:
    ratio = declared // words
    picks = [f"{name}[u32(i) / {ratio}u][u32(i) % {ratio}u * {words}u + {j}u]" for j in range(words)]
    value = f"{name}[i]" if ratio == 1 else f"{WORDS[words]}({', '.join(picks)})"
    return f"fn {name}_words{words}(i: i32) -> {WORDS[words]} {{ return {value}; }}"
