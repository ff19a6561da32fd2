import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.attention import Rope
from rushlight.passes.recognize_rope import recognize_rope
from tests.support.graphs import dim, graph_of, randn
from tests.support.rewrites import dispatch_counts, nodes_of, rewritten, spoiled


def halves(x):
    return ir.narrow(x, 3, 0, 4), ir.narrow(x, 3, 4, 4)


def rotated(x, cos, sin, turn=lambda first, second: [-second, first], axis=1):
    return x * ir.unsqueeze(cos, axis) + ir.unsqueeze(sin, axis) * ir.concat(turn(*halves(x)), 3)


def ropes(**options):
    graph = graph_of(lambda *inputs: rotated(*inputs, **options), (2, 3, 3, 8), (3, 8), (3, 8))
    inputs = spoiled(2, 3, 3, 8), randn(3, 8), randn(3, 8, seed=1)
    return nodes_of(rewritten(graph, [recognize_rope], inputs), Rope)


def test_rotate_half():
    assert len(ropes()) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"turn": lambda a, b: [b, -a]},
        {"turn": lambda a, b: [-a, b]},
        {"turn": lambda a, b: [b * 2, a]},
        {"axis": 0},
    ],
)
def test_it_declines_other_formulas(options):
    assert not ropes(**options)


def test_it_joins_the_cache_writes_and_matches_the_plain_lowering():
    def build(trace):
        tokens = dim("tokens", 5)
        q, k, v = (trace.input((1, tokens, heads, 8), DType.F32) for heads in (4, 2, 2))
        tables = [ir.positions(ir.constant(randn(9, 8, seed=seed)), 0, 2, tokens) for seed in range(2)]
        caches = [ir.State(name, (1, 9, 2, 8), DType.F32)() for name in "kv"]
        result, *written = ir.cached_attention(rotated(q, *tables), rotated(k, *tables), v, *caches, 2)
        return trace.finish([result], dict(zip(caches, written, strict=True)))

    call = [randn(1, 3, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    fused, plain = dispatch_counts(ir.trace(build), call)
    assert fused == 2 < plain
