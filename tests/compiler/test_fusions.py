"""Each fusion runs and matches the plain lowering at ragged sizes, and declines where it must."""

from functools import partial

import numpy as np
import pytest

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.quantization import RoundRows
from rushlight.plan.schema import Role
from tests.support.graphs import Loaded, dim, graph_of, open_device, randn, weight

K, N = 64, 37


def dispatch_counts(graph, *inputs, kernels="cpu", tolerance=2e-5):
    """With and without the passes. Both are checked against the interpreter."""
    loaded = [Loaded(graph, open_device(kernels), fuse=fuse) for fuse in (True, False)]
    return tuple(len(each.check(*inputs, tolerance=tolerance)) for each in loaded)


def counts_for(function):
    return dispatch_counts(graph_of(function, (dim("m", 9), K)), randn(5, K))


def project(x, seed, kind="int4", n=N):
    return ir.linear(x, weight(kind, n, K, seed=seed))


def gain(seed=0, size=K):
    return ir.constant(randn(size, seed=seed))


@pytest.mark.parametrize("activation", [ir.silu, ir.gelu_tanh])
def test_swiglu_and_geglu_are_one_dispatch(activation):
    def two_layers(x):
        for seed in (1, 3):
            x = project(x, seed + 1, n=K) * activation(project(x, seed, n=K))
        return x

    assert counts_for(two_layers) == (2, 4)


def test_swiglu_declines_when_the_gate_is_read_elsewhere():
    def layer(x):
        gate = project(x, 1)
        return [ir.silu(gate) * project(x, 2), gate * 2]

    loaded = Loaded(graph_of(layer, (5, K)), open_device("cpu"))
    assert [d.kernel for d in loaded.check(randn(5, K))].count("map") == 2


def test_projections_of_one_input_merge_with_their_biases_and_keep_one_copy_of_the_weights():
    def layer(x):
        q, k, v = (project(x, seed, n=n) + gain(seed, n) for seed, n in ((1, 40), (2, 12), (3, 12)))
        return ir.concat([v, k, q], 1)

    graph = graph_of(layer, (dim("m", 9), K))
    fused, plain = (Loaded(graph, open_device("cpu"), fuse=fuse) for fuse in (True, False))
    assert (len(fused.check(randn(5, K))), len(plain.check(randn(5, K)))) == (2, 4)
    sizes = [
        sum(b.size for b in x.executable.plan.buffers if b.role is Role.CONSTANT) for x in (fused, plain)
    ]
    assert sizes[0] <= sizes[1]


@pytest.mark.parametrize(("kind", "width"), [("f16", 5), ("f16", 6), ("int8", 32), ("int4", 32)])
def test_merged_weights_meet_exactly_even_in_the_middle_of_a_word(kind, width):
    def layer(x):
        return ir.concat([ir.linear(x, weight(kind, rows, width)) for rows in (3, 5, 7)], 1)

    loaded = Loaded(graph_of(layer, (1, width)), open_device("cpu"))
    assert [step.op.startswith("Linear") for step in loaded.steps].count(True) == 1
    loaded.check(randn(1, width))


def test_projections_of_different_formats_do_not_merge():
    assert counts_for(lambda x: [project(x, 1), project(x, 2, "f32")]) == (2, 2)


def test_a_norm_folds_into_its_one_reader():
    assert counts_for(lambda x: project(ir.norm(x, gain(), 1e-5), 1)) == (1, 2)


def test_a_norm_with_two_readers_or_a_mean_stays():
    def shared(x):
        normed = ir.norm(x, gain(), 1e-5)
        return project(normed, 1, n=K) + normed

    assert counts_for(shared) == (2, 2)
    assert counts_for(lambda x: project(ir.norm(x, gain(), 1e-5, center=True), 1)) == (2, 2)


def test_bias_activation_and_residual_are_the_products_epilogue():
    assert counts_for(lambda x: x + ir.apply("tanh", project(x, 1, n=K) + gain())) == (1, 1)


def test_an_epilogue_that_moves_elements_gets_its_own_dispatch():
    assert counts_for(lambda x: ir.flip(project(x, 1), 1) + 1) == (2, 2)


def test_fusion_stops_at_the_count_of_storage_buffers():
    graph = graph_of(lambda *xs: sum(xs[1:], xs[0]), *[(3,)] * 12)
    loaded = Loaded(graph, open_device("cpu", "baseline"))
    assert len(loaded.check(*(randn(3, seed=seed) for seed in range(12)))) == 2


def attention_layer(*, channels=16, interleaved=False, normed=False):
    def build(trace):
        x = trace.input((1, dim("tokens", 9), K), DType.F32)
        start, tokens = trace.element(trace.input((1,), DType.I64), 0), x.shape[1]
        q, k, v = (
            ir.reshape(project(x, seed, n=heads * channels), (1, tokens, heads, channels))
            for seed, heads in ((1, 6), (2, 3), (3, 3))
        )
        if normed:
            q, k = ir.norm(q, gain(1, channels), 1e-6), ir.norm(k, gain(2, channels), 1e-6)
        tables = [ir.positions(ir.constant(randn(20, channels, seed=s)), 0, start, tokens) for s in (1, 2)]
        q, k = (ir.rope(head, *tables, interleaved=interleaved) for head in (q, k))
        caches = [ir.State(name, (1, 20, 3, channels), DType.F32)() for name in "kv"]
        mixed, *written = ir.cached_attention(q, k, v, *caches, start)
        result = ir.linear(ir.reshape(mixed, (1, tokens, 6 * channels)), weight("f32", K, 6 * channels)) + x
        return trace.finish([ir.select(result, 1, tokens - 1)], dict(zip(caches, written, strict=True)))

    return ir.trace(build)


@pytest.mark.parametrize(("interleaved", "normed"), [(False, True), (True, False), (True, True)])
def test_norms_rotation_and_cache_writes_are_one_dispatch(interleaved, normed):
    graph = attention_layer(interleaved=interleaved, normed=normed, channels=24)
    fused, plain = (Loaded(graph, open_device("cpu", "baseline"), fuse=fuse) for fuse in (True, False))
    for tokens, start in ((7, 0), (1, 7), (3, 8)):
        inputs = randn(1, tokens, K), np.array([start])
        assert [d.kernel for d in fused.check(*inputs)][1:-1] == ["append_heads", "attention_cpu"]
        assert "append_heads" not in plain.routes(*inputs)


def test_heads_of_an_awkward_size_keep_the_plain_writes():
    loaded = Loaded(attention_layer(channels=6), open_device("cpu"))
    routes = loaded.routes(randn(1, 7, K), np.array([2]))
    assert "write" in routes
    assert "append_heads" not in routes


def test_only_the_last_row_goes_through_what_follows_the_cache():
    routes = Loaded(attention_layer(), open_device("cpu")).routes(randn(1, 7, K), np.array([0]))
    assert routes == ["int4_gemm", "append_heads", "attention_decode", "f32_gemv"]


def test_rows_are_not_dropped_when_another_output_needs_them():
    def layer(x):
        y = project(x, 1)
        return [ir.select(y, 0, -1), y]

    assert Loaded(graph_of(layer, (5, K)), open_device("cpu")).routes(randn(5, K)) == ["int4_gemm", "map"]


def test_a_call_without_outputs_runs_only_what_the_state_needs():
    loaded = Loaded(attention_layer(), open_device("cpu"))
    first = randn(1, 7, K), np.array([0])
    pending = loaded.executable.submit("forward", first, outputs=[])
    assert pending.result() == [None]
    assert [d.route for d in pending.run.dispatches] == ["int4_gemm", "append_heads"]
    loaded.interpret(*first)
    loaded.check(randn(1, 1, K), np.array([7]))


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_single_row_is_normed_and_rounded_inside_its_product(kernels):
    def layer(x):
        rounded = RoundRows(1e-7)(ir.norm(x, gain(), 1e-5))
        return ir.silu(project(rounded, 1)) * project(rounded, 2)

    loaded = Loaded(graph_of(layer, (dim("m", 9), K)), open_device(kernels))
    assert [len(loaded.check(randn(m, K))) for m in (5, 1)] == [3, 1]


def test_rounded_rows_that_are_read_elsewhere_stay():
    def layer(x):
        rounded = RoundRows(1e-7)(x)
        return project(rounded, 1, n=K) + rounded

    assert dispatch_counts(graph_of(layer, (1, K)), randn(1, K)) == (2, 2)


@pytest.mark.parametrize("first_is_rotated", [True, False])
def test_a_later_layer_can_attend_to_an_earlier_layers_cache(first_is_rotated):
    def build(trace):
        q, k, v = (trace.input((1, 3, 2, 8), DType.F32) for _ in range(3))
        rotate = partial(ir.rope, cos=ir.constant(randn(3, 8)), sin=ir.constant(randn(3, 8, seed=1)))
        caches = [ir.State(name, (1, 5, 2, 8), DType.F32)() for name in "kv"]
        q, k = rotate(q, interleaved=False) if first_is_rotated else q, rotate(k, interleaved=False)
        first, *written = ir.cached_attention(q, k, v, *caches, 0)
        seen = [ir.positions(cache, 1, 0, 3) for cache in written]
        second = ir.attention(rotate(first, interleaved=False), *seen, causal_offset=0)
        return trace.finish([second], dict(zip(caches, written, strict=True)))

    routes = Loaded(ir.trace(build), open_device("cpu")).routes(
        *(randn(1, 3, 2, 8, seed=s) for s in range(3))
    )
    assert ("append_heads" in routes) == first_is_rotated
