"""Bounded integer expressions: polynomials over symbols, floor divisions, minima and maxima.

A `Size` is a plain `int` whenever it is constant, so static shapes never meet this module. `==` compares
structure: True proves equality and False proves nothing. There is no `<`; ask `provably_le`.

There is no remainder atom. `x % n` is `x - n * (x // n)`, so splitting an index into coordinates and
joining them again cancels by ordinary algebra.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypeAlias

from rushlight.core.errors import UnsupportedError
from rushlight.core.time_limit import check_time

# Repeated squaring or dividing grows an expression exponentially, and a small file can ask for that.
_MOST_ATOMS = 1024
_LONGEST_SPELLING = 200_000

# A model's layers ask for the same few sums and quotients again and again.
_remembered = lru_cache(1024, typed=True)

Size: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Interval: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Symbol:
    """An unknown in `low..high`. An index may also know the size that it stays `below`."""

    name: str
    low: int
    high: int
    below: Size | None = None
    budget: tuple[str, int] | None = None
    """Another symbol's name, and the most that the product of the two can be."""

    @property
    def bounds(self) -> Interval:
        return self.low, self.high


@dataclass(frozen=True)
class Call:
    """`floordiv`, `min` or `max` of two sizes, or `quotient`: a `floordiv` of what is never negative."""

    op: str
    a: Size
    b: Size
    bounds: Interval = field(compare=False)

    @cached_property
    def name(self) -> str:
        return f"{self.op}({self.a}, {self.b})"


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant. Build one with `symbol` and arithmetic."""

    __slots__ = ("_hash", "bounds", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        check_time()
        atoms = [atom for monomial, _ in terms for atom in monomial]
        if len(atoms) > _MOST_ATOMS or sum(len(atom.name) for atom in atoms) > _LONGEST_SPELLING:
            raise UnsupportedError("a size is too intricate a function of the inputs' shapes; make it static")
        self.terms = terms
        self._hash = hash(terms)
        ranges = [_term_bounds(monomial, factor) for monomial, factor in terms]
        self.bounds: Interval = sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known until the call")

    def __repr__(self) -> str:
        def spell(monomial: Monomial, factor: int) -> str:
            names = [atom.name for atom in monomial]
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        return " + ".join(spell(*term) for term in self.terms).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other, natural=False)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self, natural=False)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


def symbol(name: str, low: int, high: int) -> Size:
    """An unknown in `low..high`, or the one number that it can be."""
    return low if low == high else _of(Symbol(name, low, high))


def within_budget(name: str, other: Size, most: int) -> Size:
    """A positive unknown. The caller ensures that its product with the symbol `other` is at most `most`."""
    partner = as_symbol(other)
    assert partner is not None
    return _of(Symbol(name, 1, most // partner.low, budget=(partner.name, most)))


def index(name: str, size: Size) -> Size:
    """An unknown in `range(size)`."""
    return 0 if upper(size) <= 1 else _of(Symbol(name, 0, upper(size) - 1, size))


def as_symbol(size: Size) -> Symbol | None:
    """The symbol that `size` is, if it is nothing more."""
    match terms(size):
        case [((Symbol() as atom,), 1)]:
            return atom
    return None


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def bounds(size: Size) -> Interval:
    return size.bounds if isinstance(size, Expr) else (size, size)


def upper(size: Size) -> int:
    return bounds(size)[1]


def provably_le(a: Size, b: Size) -> bool:
    return bounds(b - a)[0] >= 0


def divides(divisor: int, size: Size) -> bool:
    """Whether `size` is a multiple of `divisor` whatever its symbols are."""
    return all(factor % divisor == 0 for _, factor in terms(size))


def constant_part(size: Size) -> int:
    return dict(terms(size)).get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def quotient(a: Size, b: Size) -> Size:
    """`a // b` where the caller knows that neither is negative."""
    return _divide(a, b, natural=True)


def minimum(a: Size, b: Size) -> Size:
    return _extremum("min", min, a, b) if not provably_le(a, b) else a


def maximum(a: Size, b: Size) -> Size:
    return _extremum("max", max, a, b) if not provably_le(b, a) else a


def symbols(size: Size) -> set[Symbol]:
    found: set[Symbol] = set()
    for monomial, _ in terms(size):
        for atom in monomial:
            found |= {atom} if isinstance(atom, Symbol) else symbols(atom.a) | symbols(atom.b)
    return found


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace symbols by name."""

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom.name, _of(atom))
        return _CALLS[atom.op](substitute(atom.a, values), substitute(atom.b, values))

    if isinstance(size, int):
        return size
    return sum(factor * product(map(replace, monomial)) for monomial, factor in terms(size))


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for a symbol of {result}")
    return result


@_remembered
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if it is a polynomial, else None."""
    if b == 0:
        return None
    result: Size = 0
    lead, lead_factor = terms(b)[0]
    while a != 0:
        monomial, factor = terms(a)[0]
        rest = _without(monomial, lead)
        if rest is None or factor % lead_factor:
            return None
        step = _collect([(rest, factor // lead_factor)])
        result, a = result + step, a - step * b
    return result


def _name(atom: Atom) -> str:
    return atom.name


def _of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


@_remembered
def _add(a: Expr, b: Size) -> Size:
    return _collect([*a.terms, *terms(b)])


@_remembered
def _multiply(a: Expr, b: Size) -> Size:
    return _collect((tuple(sorted(m + n, key=_name)), f * g) for m, f in a.terms for n, g in terms(b))


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    """Sum terms into canonical form: highest degree first, then by name."""
    total: dict[Monomial, int] = {}
    for monomial, factor in parts:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.name for atom in term[0]]))))


def _term_bounds(monomial: Monomial, factor: int) -> Interval:
    low = high = factor
    for interval in _factor_bounds(monomial):
        corners = [a * b for a in (low, high) for b in interval]
        low, high = min(corners), max(corners)
    return low, high


def _factor_bounds(monomial: Monomial) -> list[Interval]:
    """Two symbols that share a budget count as one factor."""
    for atom in monomial:
        if isinstance(atom, Symbol) and atom.budget:
            name, most = atom.budget
            for partner in (other for other in monomial if other.name == name):
                rest = _without(monomial, (atom, partner)) or ()
                return [(atom.low * partner.bounds[0], most), *_factor_bounds(rest)]
    return [atom.bounds for atom in monomial]


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _extremum(op: str, pick: Callable[[int, int], int], a: Size, b: Size) -> Size:
    if provably_le(a, b) or provably_le(b, a):
        return b  # The callers have ruled out that it is `a`.
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    a, b = sorted((a, b), key=repr)
    return _of(Call(op, a, b, (pick(a_low, b_low), pick(a_high, b_high))))


def _stays_below(a: Size, b: Size) -> bool:
    """Whether `0 <= a < b`, using what indices know of their sizes."""
    if bounds(a)[0] < 0:
        return False
    if provably_le(a + 1, b):
        return True
    if any(factor < 0 or not all(isinstance(x, Symbol) for x in monomial) for monomial, factor in terms(a)):
        return False
    largest = {s.name: s.below - 1 for s in symbols(a) if s.below is not None}
    return bool(largest) and provably_le(substitute(a, largest) + 1, b)


@_remembered
def _divide(a: Size, b: Size, *, natural: bool) -> Size:
    """Floor division, where dividing by zero gives zero: only an empty tensor asks for that."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if b == 0:
        return 0
    if (whole := exact_quotient(a, b)) is not None:
        return whole
    if bounds(b)[0] < 0:
        reach = max(map(abs, bounds(a)))
        return _of(Call("floordiv", a, b, (-reach, reach)))

    whole, rest = _split_multiples(a, b)
    if bounds(rest)[0] < 0:  # Keep an index whole, so that it stays natural.
        whole, rest = 0, a
    if _stays_below(rest, b):
        return whole
    common = math.gcd(*(f for m, f in terms(rest) if m), *(f for _, f in terms(b)))
    if common > 1:
        rest = _collect((m, f // common) for m, f in terms(rest))
        b = _collect((m, f // common) for m, f in terms(b))

    low, high = bounds(rest)
    natural = natural or low >= 0
    divisors = [max(1, limit) for limit in bounds(b)]
    corners = [x // d for x in (max(low, 0) if natural else low, high) for d in divisors]
    if bounds(b)[0] == 0:
        corners.append(0)
    if min(corners) == max(corners):
        return whole + corners[0]
    return whole + _of(Call("quotient" if natural else "floordiv", rest, b, (min(corners), max(corners))))


def _split_multiples(a: Size, b: Size) -> tuple[Size, Size]:
    """`(whole, rest)` such that `a == whole * b + rest`."""
    if len(terms(b)) != 1:
        return 0, a
    [(divisor, scale)] = terms(b)
    whole = _collect(
        (rest, factor // scale)
        for monomial, factor in terms(a)
        if (rest := _without(monomial, divisor)) is not None and (factor % scale == 0 or not monomial)
    )
    return whole, a - whole * b


_CALLS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": lambda a, b: _divide(a, b, natural=False),
    "quotient": quotient,
    "min": minimum,
    "max": maximum,
}
