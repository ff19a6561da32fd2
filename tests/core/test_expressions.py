"""Integer expressions against Python's own integers."""

import itertools
import operator
import random

import pytest

from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.kernels.elements import ravel, unravel

RANGES = {"a": (0, 6), "b": (1, 4), "c": (-3, 3)}
POINTS = [
    dict(zip(RANGES, point, strict=True))
    for point in itertools.product(*(range(low, high + 1) for low, high in RANGES.values()))
]
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.add, operator.sub, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.floordiv, operator.mod)),
    (expr.minimum, min),
    (expr.maximum, max),
]


def random_size(rng, depth):
    """A size, and its value at each point: None where it divides by zero."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.4:
            number = rng.choice([-4, -1, 1, 2, 3, 4, 6, 8])
            return number, [number] * len(POINTS)
        name = rng.choice(list(RANGES))
        return expr.symbol(name, *RANGES[name]), [point[name] for point in POINTS]
    (a, a_values), (b, b_values) = random_size(rng, depth - 1), random_size(rng, depth - 1)
    symbolic, plain = rng.choice(OPERATIONS)
    divides = plain in (operator.floordiv, operator.mod)
    if divides and b == 0:
        return a, a_values
    pairs = zip(a_values, b_values, strict=True)
    return symbolic(a, b), [None if None in (x, y) or (divides and y == 0) else plain(x, y) for x, y in pairs]


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_within_the_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        size, values = random_size(rng, 3)
        low, high = expr.bounds(size)
        assert all(low <= value <= high for value in values if value is not None), size
        for point, value in rng.sample(list(zip(POINTS, values, strict=True)), 12):
            assert value is None or expr.evaluate(size, point) == value, (size, point)


def test_substituting_a_size_equals_substituting_its_value():
    rng = random.Random(0)
    replacement = expr.symbol("b", *RANGES["b"]) + 2
    for _ in range(200):
        size, values = random_size(rng, 3)
        replaced = expr.substitute(size, {"a": replacement})
        for point, value in zip(POINTS, values, strict=True):
            if point["a"] == point["b"] + 2 and value is not None and point["c"] in (-2, 1):
                assert expr.evaluate(replaced, point) == value, (size, point)


def test_an_exact_quotient_multiplies_back():
    rng = random.Random(0)
    for _ in range(200):
        (a, _), (b, _) = random_size(rng, 2), random_size(rng, 2)
        if b != 0:
            assert expr.exact_quotient(a * b, b) == a
            assert (found := expr.exact_quotient(a, b)) is None or found * b == a


def test_coordinates_split_as_divmod_does():
    rng = random.Random(0)
    n = expr.symbol("n", 1, 5)
    for _ in range(200):
        before = [rng.choice([1, 2, 3, 4, n, 2 * n, n + 1]) for _ in range(3)]
        after = rng.sample(before, 3)
        indices = [expr.index(f"i{axis}", size) for axis, size in enumerate(before)]
        position = ravel(indices, [before[1] * before[2], before[2], 1])
        coordinates = unravel(position, after)
        assert ravel(coordinates, [after[1] * after[2], after[2], 1]) == position
        point = {"n": rng.randint(1, 5)}
        point |= {f"i{axis}": rng.randrange(expr.evaluate(size, point)) for axis, size in enumerate(before)}
        rest, last = divmod(expr.evaluate(position, point), expr.evaluate(after[2], point))
        expected = [*divmod(rest, expr.evaluate(after[1], point)), last]
        assert [expr.evaluate(coordinate, point) for coordinate in coordinates] == expected


def test_an_index_cancels_against_its_own_dynamic_size():
    n = expr.symbol("n", 0, 100)
    row, column = expr.index("row", 7), expr.index("column", n)
    assert unravel(row * n + column, (7, n)) == [row, column]


@pytest.mark.parametrize("step", [lambda x: x * x, lambda x: x * x + 1, lambda x: x // 3 + x // 5])
def test_a_size_that_doubles_with_each_op_is_refused(step):
    size = expr.symbol("n", 0, 1 << 30)
    with pytest.raises(UnsupportedError, match="too intricate"):
        for _ in range(40):
            size = step(size)


def test_an_undecided_comparison_proves_nothing():
    n = expr.symbol("n", 0, 8)
    assert expr.provably_le(n, 8)
    assert not expr.provably_le(n, 7)
    assert not expr.provably_le(1, n)
    with pytest.raises(TypeError, match="not known until the call"):
        bool(n)


def test_a_budget_bounds_a_product():
    length = expr.symbol("length", 4, 30)
    count = expr.within_budget("count", length, 100)
    assert expr.bounds(count) == (1, 25)
    assert expr.bounds(3 * count * length) == (12, 300)
    assert expr.bounds(count * length * length) == (16, 3000)
