from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.model import Model
from rushlight.core.dtypes import DType
from rushlight.plan.profile import Profile
from rushlight.runtime.native.libraries import Library
from tests.support.graphs import Loaded, dim, graph_of, has_tensor_cores, open_device, randn, weight
from tests.support.matrices import imitated

needs_tensor_cores = pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
F16_OPERANDS = 2e-3


@pytest.fixture
def apples_matrices(monkeypatch):
    """A device that compiles for the matrices of Apple's GPUs, and imitates them."""
    monkeypatch.setattr(Library, "dialect", lambda *given, own=Library.dialect: imitated(own(*given)))
    matrices = {
        "matrix_size": 8,
        "matrix_lanes": 32,
        "matrix_rows": 8,
        "matrix_columns": 8,
        "matrix_floats": True,
    }
    with rushlight.Device() as device:
        profile = replace(
            device._gpu.profile, software=False, integer_dots=False, tuning=(("tile_groups", 4),)
        )
        device._gpu.profile = replace(profile, workgroup_bytes=32 << 10, **matrices)
        yield device


def plain(kind, n, k, **options):
    return lambda x: ir.linear(x, weight(kind, n, k, **options)) + ir.constant(randn(n))


def normed_swiglu(kind, n, k):
    def layer(x):
        normed = ir.norm(x, ir.constant(randn(k)), 1e-5)
        gate, up = (ir.linear(normed, weight(kind, n, k, seed=seed)) for seed in (1, 2))
        return ir.silu(gate) * up

    return layer


@pytest.mark.parametrize(
    ("layer", "kind", "n", "k", "profile"),
    [
        (plain, "int4", 37, 96, "native"),
        (plain, "int4", 10, 4128, "baseline"),  # x does not fit in workgroup memory at once.
        (normed_swiglu, "int4", 22, 1184, "native"),
        (plain, "int8", 36, 80, "native"),
        (plain, "f16", 19, 43, "baseline"),
        (normed_swiglu, "f32", 21, 70, "baseline"),
    ],
)
def test_one_plan_switches_routes_with_the_row_count(layer, kind, n, k, profile):
    loaded = Loaded(graph_of(layer(kind, n, k), (dim("m", 40), k)), open_device("gpu", profile))
    for m, algorithm in (
        (33, "gemm_32x32"),
        (1, "gemv"),
        (2, "few_rows"),
        (15, "few_rows"),
        (17, "gemm_32x32"),
    ):
        assert loaded.routes(randn(m, k)) == [f"{kind}_{algorithm}"]
    assert loaded.routes(randn(0, k)) == []


@pytest.mark.parametrize(
    ("layer", "kind"), [(plain, "int4"), (normed_swiglu, "int4"), (normed_swiglu, "f32")]
)
def test_software_adapters_have_the_same_split(layer, kind):
    loaded = Loaded(graph_of(layer(kind, 37, 96), (dim("m", 20), 96)), open_device("cpu"))
    for m, algorithm in ((17, "gemm"), (1, "gemv"), (2, "gemm")):
        assert loaded.routes(randn(m, 96)) == [f"{kind}_{algorithm}"]


def test_int4_groups_smaller_than_a_load_keep_their_own_scales():
    loaded = Loaded(graph_of(plain("int4", 9, 48, group=8), (1, 48)), open_device("gpu"))
    assert loaded.routes(randn(1, 48)) == ["int4_gemv"]


def test_a_static_graph_holds_only_the_route_that_it_needs():
    [step] = Loaded(graph_of(plain("int4", 8, 32), (1, 32)), open_device("gpu")).steps
    assert [route.name for route in step.routes] == ["int4_gemv"]


def test_larger_products_take_larger_tiles():
    loaded = Loaded(graph_of(plain("int4", 1027, 32), (dim("m", 2100), 32)), open_device("gpu"))
    assert loaded.routes(randn(2049, 32)) == ["int4_gemm_128x128"]
    assert loaded.routes(randn(600, 32)) == ["int4_gemm_64x64"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "k"), [("f32", 70), ("int4", 96), ("Q4_K", 256)])
def test_large_tiles_hold_both_halves_of_a_gated_product(kind, k):
    device = open_device("gpu", tuning=(("tile_groups", 4),))
    loaded = Loaded(graph_of(normed_swiglu(kind, 131, k), (dim("m", 200), k)), device)
    for m, tile in ((193, "128x128"), (67, "64x64")):
        assert loaded.routes(randn(m, k)) == [f"{kind.lower()}_gemm_{tile}"]


@pytest.mark.parametrize("transposed", [False, True])
def test_batched_products_load_along_either_axis(transposed):
    def product(a, b):
        return ir.matmul(ir.transpose(a), b) if transposed else ir.matmul(a, ir.transpose(b))

    shapes = [(3, dim("k", 50), 37), (3, dim("k", 50), 44)] if transposed else [(3, 37, 21), (3, 44, 21)]
    loaded = Loaded(graph_of(product, *shapes), open_device("gpu"))
    inputs = [randn(3, 21, 37), randn(3, 21, 44)] if transposed else [randn(3, 37, 21), randn(3, 44, 21)]
    assert loaded.routes(*inputs) == ["f32_gemm_32x32"]
    assert ("f32_gemv", "the product is batched") in loaded.steps[0].declined


@needs_tensor_cores
@pytest.mark.parametrize(
    ("layer", "kind", "n", "k"),
    [(plain, "int4", 1027, 96), (normed_swiglu, "int4", 516, 160), (normed_swiglu, "int8", 515, 72)],
)
def test_quantised_products_run_on_tensor_cores(layer, kind, n, k):
    loaded = Loaded(graph_of(layer(kind, n, k), (dim("m", 2100), k)), open_device("tensor"))
    assert loaded.routes(randn(2049, k), tolerance=F16_OPERANDS) == [f"{kind}_tensor_gemm_128x128"]
    assert loaded.routes(randn(70, k), tolerance=F16_OPERANDS) == [f"{kind}_tensor_gemm_64x64"]


@needs_tensor_cores
@pytest.mark.parametrize(("layer", "kind", "n"), [(plain, "int8", 2051), (normed_swiglu, "int4", 1028)])
def test_whole_steps_of_k_are_loaded_straight_from_storage(layer, kind, n):
    loaded = Loaded(graph_of(layer(kind, n, 128), (dim("m", 2100), 128)), open_device("tensor"))
    for m, tile in ((2049, "256x64"), (300, "128x64"), (70, "128x64")):
        assert loaded.routes(randn(m, 128), tolerance=F16_OPERANDS) == [f"{kind}_tensor_gemm_{tile}"]


@needs_tensor_cores
@pytest.mark.parametrize(
    ("layer", "n", "k", "tiles"),
    [
        (plain, 131, 1120, "64x128 64x128"),
        (normed_swiglu, 70, 544, "64x128 64x128"),
        (plain, 131, 1088, "128x64 64x64"),
    ],
)
def test_few_rows_on_tensor_cores_split_k(layer, n, k, tiles):
    loaded = Loaded(graph_of(layer("int4", n, k), (dim("m", 100), k)), open_device("tensor"))
    for m, tile in zip((100, 50, 9), [*tiles.split(), "32x64"], strict=True):
        assert loaded.routes(randn(m, k), tolerance=F16_OPERANDS) == [f"int4_tensor_split_{tile}"]


@needs_tensor_cores
@pytest.mark.parametrize(("k", "tile"), [(72, "64x64"), (128, "128x64")])
def test_a_transposed_quantised_weight_runs_on_tensor_cores(k, tile):
    graph = graph_of(lambda dy: ir.linear(dy, ir.transpose(weight("int4", k, 96))), (40, k))
    routes = Loaded(graph, open_device("tensor")).routes(randn(40, k), tolerance=F16_OPERANDS)
    assert routes == [f"int4_tensor_gemm_{tile}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "kind", "n", "k"), [(normed_swiglu, "Q4_K", 70, 512), (plain, "int4", 131, 544)]
)
def test_apples_f32_matrices_multiply_quantised_weights(apples_matrices, layer, kind, n, k):
    loaded = Loaded(graph_of(layer(kind, n, k), (dim("m", 70), k)), apples_matrices)
    for m, route in ((70, "gemm_64x128"), (40, "gemm_32x64"), (9, "split_32x64")):
        assert loaded.routes(randn(m, k), tolerance=F16_OPERANDS) == [f"{kind.lower()}_tensor_{route}"]


@pytest.mark.slow
def test_apples_f32_matrices_load_f16_operands_along_either_axis(apples_matrices):
    for product, shape in (
        (lambda a, b: ir.matmul(ir.transpose(a), b), (2, 70, 48)),
        (lambda a, b: ir.matmul(a, ir.transpose(b)), (2, 41, 70)),
    ):
        loaded = Loaded(graph_of(product, shape, shape), apples_matrices, precision=DType.F16)
        inputs = randn(*shape), randn(*shape, seed=1)
        assert loaded.routes(*inputs, tolerance=F16_OPERANDS)[-1] == "f16_tensor_gemm_32x64"


@pytest.mark.slow
def test_only_a_language_models_narrow_weights_take_integer_products():
    def routes(kind, tolerance, **options):
        graph = graph_of(normed_swiglu(kind, 37, 96), (130, 96))
        device = open_device("integer", tuning=(("tile_groups", 4),))
        return Loaded(graph, device, **options).routes(randn(130, 96), tolerance=tolerance)

    assert routes("int4", 2e-2, rounds_activations=True) == ["int4_integer_gemm_128x64"]
    assert routes("int4", 2e-5) == ["int4_gemm_64x64"]
    assert routes("int8", 2e-5, rounds_activations=True) == ["int8_gemm_64x64"]


def test_integer_products_keep_a_nan_and_a_row_of_zeros():
    graph, x = graph_of(lambda x: ir.linear(x, weight("int4", 8, 64)), (20, 64)), randn(20, 64)
    x[0], x[1, 40] = 0, np.nan
    [y] = (
        Loaded(graph, open_device("integer"), rounds_activations=True)
        .executable.submit("forward", [x])
        .result()
    )
    assert not y[0].any() and np.isnan(y[1]).all() and np.isfinite(y[2:]).all()


@needs_tensor_cores
@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_activations_beyond_f16s_range_survive_tensor_cores(magnitude):
    graph = graph_of(lambda x: ir.linear(x, weight("int4", 40, 64)), (40, 64))
    Loaded(graph, open_device("tensor")).check(randn(40, 64) * np.float32(magnitude), tolerance=F16_OPERANDS)


@needs_tensor_cores
def test_f32_products_use_tensor_cores_only_when_asked():
    graph = graph_of(lambda a, b: ir.matmul(ir.transpose(a), b), (2, 70, 41), (2, 70, 48))
    inputs = randn(2, 70, 41), randn(2, 70, 48)
    assert Loaded(graph, open_device("tensor")).routes(*inputs) == ["f32_gemm_32x32"]
    halved = Loaded(graph, open_device("tensor"), precision=DType.F16)
    assert halved.routes(*inputs, tolerance=F16_OPERANDS)[-1] == "f16_tensor_gemm_64x64"


def test_few_rows_fit_many_threads_with_little_memory_and_no_subgroups():
    with rushlight.Device(profile="baseline") as wide:
        wide._gpu.profile = replace(wide._gpu.profile, invocations=256, software=False)
        loaded = Loaded(graph_of(normed_swiglu("int4", 22, 1184), (dim("m", 4), 1184)), wide)
        assert loaded.routes(randn(3, 1184)) == ["int4_few_rows"]


@pytest.mark.parametrize("lanes", [16, 32, 64])
def test_every_thread_of_a_tensor_tile_has_weights_to_stage(lanes):
    graph = graph_of(plain("Q4_0", 512, 1024), (dim("m", 2048), 1024))
    matrices = {"matrix_size": 16, "matrix_rows": 16, "matrix_columns": 16, "matrix_lanes": lanes}
    profile = Profile(
        "native", workgroup_bytes=1 << 16, invocations=1024, f16=True, subgroups=True, **matrices
    )
    plan, _ = Model({"forward": graph}).compile(profile)
    sources = [shader.source for shader in plan.shaders if "tensor" in shader.kernel]
    assert sources and all("stage_b(thread" in source for source in sources)
