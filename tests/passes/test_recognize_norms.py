import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.reductions import Norm, Reduce
from rushlight.ops.reductions import var
from rushlight.passes.fold_constants import fold_constants
from rushlight.passes.recognize_norms import recognize_norms
from tests.support.graphs import dim, graph_of, randn
from tests.support.rewrites import dispatch_counts, nodes_of, rewritten, spoiled

PASSES = [fold_constants, recognize_norms]


def mean(x, axis=-1):
    return ir.mean(x, [axis], keep=True)


def root(x):
    return ir.apply("sqrt", x + 0.1)


def rms(x):
    return x * ir.apply("rsqrt", mean(x * x) + 0.1)


def layer(x, gain):
    centred = x - mean(x)
    return gain * (centred / root(mean(centred * centred))) + gain


def through_f32(x, gain):
    half = ir.cast(x, DType.F16)
    return ir.cast(gain, DType.F16) * ir.cast(rms(ir.widen(half)), DType.F16)


NORMS = {
    "rms": (lambda x, gain: rms(x) * gain, False),
    "divided": (lambda x, gain: x / root(mean(x * x)), False),
    "reciprocal": (lambda x, gain: 1.0 / root(mean(x * x)) * 1.0 * x, False),
    "through_f32": (through_f32, False),
    "gain_by_row": (lambda x, gain: rms(x) * ir.unsqueeze(gain, 1), False),
    "layer": (layer, True),
    "variance": (lambda x, gain: (x - mean(x)) / root(var(x, [-1], 0, True)), True),
}
OTHERS = {
    "other_axis": lambda x, gain: x / root(mean(x * x, 1)),
    "spread_over_columns": lambda x, gain: x / ir.transpose(root(mean(x * x))),
    "sum": lambda x, gain: x / root(ir.reduce("sum", x * x, [-1], keep=True)),
    "unbiased": lambda x, gain: (x - mean(x)) / root(var(x, [-1], 1, True)),
    "only_the_variance_centred": lambda x, gain: x / root(var(x, [-1], 0, True)),
    "other_tensor": lambda x, gain: (x + gain) / root(mean(x * x)),
    "rounded_on_one_side": lambda x, gain: ir.widen(ir.cast(x, DType.F16)) / root(mean(x * x)),
    "eps_outside": lambda x, gain: x / (ir.apply("sqrt", mean(x * x)) + 0.1),
}


def after_passes(function):
    graph = graph_of(function, (dim("batch", 3), 6, 6), (6,))
    return rewritten(graph, PASSES, (randn(2, 6, 6) + 1, randn(6)), (spoiled(2, 6, 6), randn(6)))


@pytest.mark.parametrize("name", NORMS)
def test_spellings(name):
    function, center = NORMS[name]
    after = after_passes(function)
    assert [node.op for node in nodes_of(after, Norm)] == [Norm(pytest.approx(0.1), center)]
    assert not nodes_of(after, Reduce)


def test_the_gain_joins_the_norm():
    after = after_passes(NORMS["rms"][0])
    assert nodes_of(after, Norm)[0].inputs[1] is after.inputs[1]


@pytest.mark.parametrize("name", OTHERS)
def test_it_declines_other_formulas(name):
    assert not nodes_of(after_passes(OTHERS[name]), Norm)


def test_it_matches_the_plain_lowering_on_a_device():
    graph = graph_of(layer, (dim("rows", 5), 37), (37,))
    fused, plain = dispatch_counts(
        graph, (randn(5, 37), randn(37)), (spoiled(5, 37), randn(37)), (randn(2, 37), randn(37))
    )
    assert fused == 1 < plain
