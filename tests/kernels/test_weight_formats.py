"""Every GGUF type against the `gguf` package's decoder, on every route that reads weights."""

import gguf
import numpy as np
import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.reference import computed
from rushlight.plan.schema import Role
from rushlight.quant import GGUF_FORMATS
from tests.support.ggml_blocks import decoded, random_blocks
from tests.support.graphs import Loaded, dim, graph_of, has_tensor_cores, open_device, randn, repacked

KINDS = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
each_kind = pytest.mark.parametrize("kind", KINDS)


def each_kind_in_tiers(first, rest):
    """A software adapter takes seconds to compile each of a GPU's kernels, so most kinds carry a mark."""
    kinds = [kind if kind in first else pytest.param(kind, marks=rest) for kind in KINDS]
    return pytest.mark.parametrize("kind", kinds)


def matrix(kind, rows, seed=0):
    """Rows of an odd number of records, as a value and as the `gguf` package decodes them."""
    columns = 768 if GGUF_FORMATS[kind].span == 256 else 160
    data = random_blocks(kind, rows, columns, seed)
    return repacked(kind, data, columns), decoded(kind, data)


def routes_of_products(kind, device, counts, *, rows=37, tolerance=2e-5, **options):
    """Runs a normed SwiGLU and a plain product at each count of tokens, and gives the routes' names."""
    (gate, gate_floats), (up, up_floats), (plain, plain_floats) = (matrix(kind, rows, s) for s in range(3))
    gain = randn(gate.shape[1])

    def layers(x):
        normed = ir.norm(x, ir.constant(gain), 1e-5)
        return [ir.silu(ir.linear(normed, gate)) * ir.linear(normed, up), ir.linear(x, plain)]

    loaded, routes = Loaded(graph_of(layers, (dim("m", max(counts)), len(gain))), device, **options), []
    for count in counts:
        x = randn(count, len(gain))
        loaded.executable.poison_scratch()
        call = loaded.executable.submit("forward", [x])
        normed = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 1e-5) * gain
        opened = normed @ gate_floats.T
        wanted = [opened / (1 + np.exp(-opened)) * (normed @ up_floats.T), x.astype(float) @ plain_floats.T]
        for got, expected in zip(call.result(), wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max())
        routes.append(call.run.dispatches[-1].route.removeprefix("int8_").removeprefix(f"{kind.lower()}_"))
    return routes


def test_these_are_all_the_types():
    assert sorted(GGUF_FORMATS) == sorted(KINDS)


@each_kind
def test_repacking_loses_no_bit_and_adds_few(kind):
    span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(0, 256, (64, 8 * size), np.uint8)  # With every kind of scale.
    weight = repacked(kind, data, 8 * span)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(computed(weight), decoded(kind, data), rtol=0, atol=0)
    assert sum(plane.op.read().nbytes for plane in weight.inputs) <= 1.04 * data.nbytes


@each_kind
def test_an_embedding_gives_the_decoded_rows(kind):
    table, expected = matrix(kind, 11)
    graph = ir.trace(lambda trace: trace.finish([ir.take(table, trace.input((dim("n", 11),), DType.I64))]))
    rows = np.array([10, 0, 3, 3, 7])
    [got] = Loaded(graph, open_device("gpu")).executable.submit("forward", [rows]).result()
    np.testing.assert_allclose(got, expected[rows], rtol=0, atol=2e-7 * abs(expected).max())


@each_kind
def test_products_on_a_software_adapter(kind):
    assert routes_of_products(kind, open_device("cpu"), [11, 1]) == ["gemm", "gemv"]


@each_kind_in_tiers(["Q4_K", "Q6_K"], pytest.mark.slow)
def test_products_of_few_rows(kind):
    assert routes_of_products(kind, open_device("gpu"), [7, 1]) == ["few_rows", "gemv"]


@each_kind_in_tiers(["Q6_K"], pytest.mark.slow)
def test_products_of_few_rows_in_16_bit_integers(kind):
    routes = routes_of_products(kind, open_device("integer"), [3, 1], tolerance=1e-4, rounds_activations=True)
    assert routes == ["few_rows", "gemv"]


@pytest.mark.slow
@each_kind_in_tiers(["Q4_K"], pytest.mark.heavy)
def test_few_rows_share_the_cores_in_fours_or_in_twos(kind):
    """The gated product has enough rows of weights to take them in fours."""
    device, options = open_device("integer"), {"tolerance": 1e-4, "rounds_activations": True}
    assert routes_of_products(kind, device, [7, 3, 2], rows=2051, **options) == ["few_rows"] * 3


@pytest.mark.slow
@each_kind_in_tiers(["Q4_0", "Q5_K", "Q6_K", "MXFP4"], pytest.mark.heavy)
def test_products_within_a_browsers_limits(kind):
    routes = routes_of_products(kind, open_device("gpu", "baseline"), [35, 1, 3])
    assert routes == ["gemm_32x32", "gemv", "few_rows"]


@pytest.mark.heavy
@each_kind
def test_products_in_large_tiles(kind):
    assert routes_of_products(kind, open_device("gpu"), [2049, 600], rows=1027) == [
        "gemm_128x128",
        "gemm_64x64",
    ]


@pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
@each_kind
def test_products_on_tensor_cores(kind):
    """Only the longer rows are whole steps of a direct tile, and worth splitting."""
    if GGUF_FORMATS[kind].span == 256:
        tuning, expected = (
            (("tile_groups", 64),),
            "gemm_256x64 gemm_128x64 split_256x64 split_128x64 split_64x64 split_32x64",
        )
    else:
        tuning, expected = (), "gemm_128x128 gemm_64x128 gemm_64x64 gemm_64x64 gemm_64x64 gemm_32x64"
    device, counts = open_device("tensor", tuning=tuning), [2049, 1000, 200, 70, 50, 9]
    routes = routes_of_products(kind, device, counts, rows=1027, tolerance=2e-3)
    assert routes == [f"tensor_{name}" for name in expected.split()]


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "Q2_K" else pytest.param(kind, marks=pytest.mark.slow)
        for kind in KINDS
        if kind != "Q8_0"
    ],
)
def test_products_in_integers(kind):
    """Activations that 8 bits hold exactly give the exact product."""
    table, floats = matrix(kind, 70)
    x = np.random.default_rng(0).integers(-127, 128, (67, floats.shape[1] // 32, 32)).astype(np.float32)
    x[..., 5] = 127
    x = (x * randn(*x.shape[:2], 1)).reshape(67, -1)
    loaded = Loaded(
        graph_of(lambda x: ir.linear(x, table), x.shape),
        open_device("integer", "baseline"),
        rounds_activations=True,
    )
    call, expected = loaded.executable.submit("forward", [x]), x.astype(float) @ floats.T
    np.testing.assert_allclose(call.result()[0], expected, rtol=0, atol=2e-5 * abs(expected).max())
    assert call.run.dispatches[-1].route == f"{kind.lower()}_integer_gemm_64x64"


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_no_route_writes_a_weight_out_as_floats(kind):
    weight, floats = matrix(kind, 256)
    graph = graph_of(lambda x: ir.linear(x, weight), (dim("m", 20), weight.shape[1]))
    plan = Loaded(graph, open_device("gpu", "baseline")).executable.plan
    assert sum(b.size for b in plan.buffers if b.role is Role.SCRATCH) < floats.nbytes / 8
