"""8da4w's rounding of activations, which is one step when a row's parameters are its own."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.quantization import RoundRows, fit_codes, round_rows
from rushlight.ir.reference import interpret
from rushlight.ops.int4 import linear_dq8ca_q4gsw
from rushlight.ops.quantization import choose_qparams_affine, quantize_affine
from tests.support.graphs import Loaded, dim, graph_of, open_device
from tests.support.quantization import near_codes
from tests.support.rewrites import nodes_of


def through_int8(x, fitted=None, low=-128):
    scale, zero = fit_codes(fitted or x, low, 127, float(np.finfo(np.float32).tiny))
    return round_rows(x, scale, ir.cast(zero, DType.I8))


@pytest.mark.parametrize(("kernels", "width"), [("cpu", 12), ("gpu", 131)])
def test_rows_are_rounded_in_one_dispatch(kernels, width):
    x = near_codes(5, width)
    x[1], x[2, 3] = 0, np.nan
    x[3] = [255, *np.arange(1.2, width)]  # Its range still starts at 0, so a step is 1.
    graph = graph_of(through_int8, (dim("rows", 9), width))
    assert [d.kernel for d in Loaded(graph, open_device(kernels)).check(x)] == ["round_rows"]
    np.testing.assert_allclose(interpret(graph, [x])[0][3], np.round(x[3]))


@pytest.mark.parametrize(
    "function", [lambda x: through_int8(x, fitted=x * 0.5), lambda x: through_int8(x, low=-127)]
)
def test_other_parameters_are_applied_as_given(function):
    assert not nodes_of(graph_of(function, (3, 8)), RoundRows)


def test_scales_that_assumed_int8_are_refused_for_other_codes():
    def function(x):
        scale, zero = choose_qparams_affine(x, "ASYMMETRIC", (1, 8), None)
        return quantize_affine(x, (1, 8), scale, zero, None, dtype=DType.U8)

    with pytest.raises(rushlight.Error, match="quant_min"):
        graph_of(function, (3, 8))


@pytest.mark.heavy
def test_a_long_8da4w_linear_gives_the_same_bits_every_time(device):
    """A race would show only now and then, and only on a real GPU."""
    rng = np.random.default_rng(0)
    packed = ir.constant(rng.integers(256, size=(384, 192), dtype=np.uint8))
    scales = ir.constant(rng.uniform(0.01, 0.02, (12, 384)).astype(np.float32))

    def function(x):
        scale, zero = choose_qparams_affine(x, "ASYMMETRIC", (1, 1, 384), None)
        return linear_dq8ca_q4gsw(x, scale, zero, packed, None, scales, 32)

    program, x = Loaded(graph_of(function, (1, 1500, 384)), device), near_codes(1500, 384)[None]
    program.check(x, tolerance=1e-3)  # Tensor cores take the operands as f16.
    results = {program.executable.submit("forward", [x]).result()[0].tobytes() for _ in range(100)}
    assert len(results) == 1
