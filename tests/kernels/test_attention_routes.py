import itertools

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.attention import Attention
from tests.support.graphs import Loaded, dim, graph_of, has_tensor_cores, open_device, randn

needs_tensor_cores = pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")


def cached(heads, key_heads, channels, dtype, context=300):
    def build(trace):
        tokens = dim("tokens", 200)
        q, k, v = (trace.input((1, tokens, n, channels), DType.F32) for n in (heads, key_heads, key_heads))
        start = trace.element(trace.input((1,), DType.I64), 0)
        caches = [ir.State(name, (1, context, key_heads, channels), dtype)() for name in "kv"]
        result, *written = ir.cached_attention(q, k, v, *caches, start)
        return trace.finish([result], dict(zip(caches, written, strict=True)))

    return ir.trace(build)


def call(tokens, start, heads, key_heads, channels):
    q, k, v = (
        randn(1, tokens, n, channels, seed=i + start) for i, n in enumerate((heads, key_heads, key_heads))
    )
    # Later keys score far higher, so that running maxima have to move.
    growth = np.linspace(1, 6, tokens, dtype=np.float32).reshape(1, -1, 1, 1)
    return q, k * growth, v, np.array([start])


@pytest.mark.parametrize(
    ("kernels", "profile", "geometry", "dtype"),
    [
        ("gpu", "native", (8, 2, 64), DType.F16),
        ("gpu", "baseline", (3, 1, 20), DType.F32),
        pytest.param("gpu", "baseline", (4, 2, 80), DType.F16, marks=pytest.mark.slow),
        pytest.param("gpu", "baseline", (2, 1, 256), DType.F16, marks=pytest.mark.slow),
        pytest.param("gpu", "native", (18, 2, 128), DType.F16, marks=pytest.mark.slow),
        ("cpu", "native", (6, 2, 18), DType.F16),
    ],
)
def test_cached_attention_switches_between_prefill_and_decode(kernels, profile, geometry, dtype):
    loaded = Loaded(cached(*geometry, dtype), open_device(kernels, profile))
    for tokens, start in ((127, 0), (1, 127), (1, 128), (37, 129), (1, 166), (2, 0), (1, 0)):
        route = loaded.routes(*call(tokens, start, *geometry))[-1]
        assert route == ("attention_decode" if tokens == 1 else "attention_prefill")


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "value_channels"), [(33, 60), (36, 128), (100, 20)])
def test_tiles_take_values_of_another_width_than_keys(channels, value_channels):
    shapes = (1, 37, 2, channels), (1, 45, 1, channels), (1, 45, 1, value_channels)
    loaded = Loaded(graph_of(ir.attention, *shapes), open_device("gpu"))
    assert loaded.routes(*(randn(*shape) for shape in shapes)) == ["attention_prefill"]


@needs_tensor_cores
@pytest.mark.parametrize("geometry", [(8, 2, 64), (3, 1, 20), (4, 2, 128)])
def test_an_f16_cache_is_read_by_tensor_cores(geometry):
    loaded = Loaded(cached(*geometry, DType.F16), open_device("tensor"))
    for tokens, start in ((199, 0), (37, 199), (2, 0)):
        assert loaded.routes(*call(tokens, start, *geometry), tolerance=5e-3)[-1] == "attention_tensor"


@needs_tensor_cores
def test_an_f32_cache_is_not():
    loaded = Loaded(cached(2, 1, 16, DType.F32), open_device("tensor"))
    assert loaded.routes(*call(9, 0, 2, 1, 16))[-1] == "attention_prefill"


@pytest.mark.parametrize("kernels", ["cpu", "gpu", pytest.param("tensor", marks=needs_tensor_cores)])
def test_masks_may_hide_a_whole_tile_or_a_whole_row(kernels):
    queries, keys = dim("queries", 9), dim("keys", 140)
    shapes = (2, queries, 2, 8), (2, keys, 2, 8), (2, keys, 2, 12), (2, 1, queries, keys)
    precision, tolerance = (DType.F16, 2e-3) if kernels == "tensor" else (DType.F32, 2e-5)
    loaded = Loaded(graph_of(ir.attention, *shapes), open_device(kernels), precision=precision)
    for count in (9, 1):
        mask = randn(2, 1, count, 131)
        mask[0, :, :, :130] = -np.inf
        mask[1, :, 0] = -np.inf
        loaded.check(
            randn(2, count, 2, 8), randn(2, 131, 2, 8), randn(2, 131, 2, 12), mask, tolerance=tolerance
        )


@pytest.mark.parametrize("safe_softmax", [True, False])
@pytest.mark.parametrize("kernels", ["cpu", "gpu", pytest.param("tensor", marks=needs_tensor_cores)])
def test_numbers_that_are_not_finite_spread_as_in_the_decomposition(kernels, safe_softmax):
    def function(q, k, v, mask):
        mask = ir.broadcast_to(mask, (6, 1, q.shape[1], 140))
        return Attention(0.5, None, safe_softmax)(q, k, v, mask, ir.apply("eq", mask, -1e4))

    shapes = (6, dim("queries", 5), 1, 4), (6, 140, 1, 4), (6, 140, 1, 4), (6, 1, 1, 140)
    precision, tolerance = (DType.F16, 2e-3) if kernels == "tensor" else (DType.F32, 2e-5)
    loaded = Loaded(graph_of(function, *shapes), open_device(kernels), precision=precision)
    for queries, number, place in itertools.product((1, 5), (np.nan, np.inf, -np.inf), (0, 133)):
        k, v, mask = randn(*shapes[1]), randn(*shapes[2], seed=1), randn(*shapes[3])
        mask[[0, 3], ..., place], mask[1, ..., place], mask[5] = -1e4, -np.inf, -np.inf
        # A key that is replaced, masked or seen; a value of no weight; all keys; and no key to see.
        k[:3, place, 0, 1] = v[3, place, 0, 1] = k[4, :, 0, 1] = number
        loaded.check(randn(6, queries, 1, 4), k, v, mask, tolerance=tolerance)


def test_heads_too_wide_for_the_kernels_are_decomposed():
    shape = (1, 3, 1, 516)
    loaded = Loaded(graph_of(ir.attention, shape, shape, shape), open_device("cpu"))
    assert "softmax" in loaded.routes(*(randn(*shape, seed=seed) for seed in range(3)))


def test_no_scratch_grows_with_the_square_of_the_length():
    length = dim("length", 4096)
    loaded = Loaded(graph_of(ir.attention, *[(1, length, 1, 8)] * 3), open_device("gpu"))
    assert loaded.executable.plan.nbytes < 5 * 4096 * 8 * 4


def test_a_key_beyond_f16s_range_is_an_error():
    q, k, v, start = call(2, 0, 6, 2, 18)
    with pytest.raises(rushlight.Error, match='kv_cache="f32"'):
        Loaded(cached(6, 2, 18, DType.F16), open_device("cpu")).check(q, k * 1e6, v, start)


def test_keys_without_channels_weigh_every_value_alike():
    shapes = (1, 2, 2, 0), (1, 3, 2, 0), (1, 3, 2, 4)
    Loaded(graph_of(ir.attention, *shapes), open_device("gpu")).check(*(randn(*shape) for shape in shapes))
