import pytest

from rushlight import ir
from rushlight.ir.attention import Rope
from rushlight.passes.recognize_paired_rope import recognize_paired_rope
from tests.support.graphs import graph_of, randn
from tests.support.rewrites import nodes_of, rewritten


def neighbours(x):
    return [ir.narrow(x, 3, start, 4, step=2) for start in (0, 1)]


def rotation(even, odd, cos, sin):
    return [even * cos - odd * sin, even * sin + odd * cos]


def ropes(split=neighbours, rotate=rotation, axis=1):
    def rotated(x, *tables):
        parts = rotate(*split(x), *(ir.unsqueeze(table, axis) for table in tables))
        return ir.reshape(ir.concat([ir.unsqueeze(part, 4) for part in parts], 4), x.shape)

    graph = graph_of(rotated, (2, 3, 3, 8), (3, 4), (3, 4))
    inputs = randn(2, 3, 3, 8), randn(3, 4), randn(3, 4, seed=1)
    return nodes_of(rewritten(graph, [recognize_paired_rope], inputs), Rope)


@pytest.mark.parametrize("rotate", [rotation, lambda e, o, c, s: [c * e - s * o, c * o + e * s]])
def test_pairs_rotated_in_any_order(rotate):
    assert len(ropes(rotate=rotate)) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"rotate": lambda e, o, c, s: [e * c - o * s, e * c + o * s]},
        {"rotate": lambda e, o, c, s: [e * c + o * s, o * c - e * s]},
        {"rotate": lambda e, o, c, s: [o * s - e * c, e * s + o * c]},
        {"split": lambda x: [ir.narrow(x, 3, start, 4) for start in (0, 4)]},
        {"split": lambda x: [neighbours(x)[0], neighbours(-x)[1]]},
        {"axis": 0},
    ],
)
def test_it_declines_other_formulas(options):
    assert not ropes(**options)
