"""Ordinary inputs just work, and a bad call changes nothing."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from tests.support import programs
from tests.support.graphs import dim
from tests.support.programs import TABLE, from_ir

X = programs.rows(4)


@pytest.fixture(scope="module")
def layer(device):
    with rushlight.load(programs.layer(), device=device) as program:
        yield program


@pytest.fixture(scope="module")
def counter(device):
    with rushlight.load(programs.counter(), device=device) as program:
        yield program


ORDINARY = {
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "broadcast": np.broadcast_to(X[0], X.shape),
    "fortran": np.asfortranarray(X),
    "read-only": np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "big-endian": X.astype(">f4"),
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "bfloat16": X.astype(DType.BF16.numpy),
    "list": X.tolist(),
    "list of ints": [list(range(8))],
    "no rows": X[:0],
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_floats(layer, kind):
    result = layer(ORDINARY[kind])
    assert (result.dtype, result.flags.writeable) == (np.float32, True)
    np.testing.assert_allclose(result, programs.layer_result(np.array(ORDINARY[kind], "f")), atol=1e-5)


@pytest.mark.parametrize("ids", [[1, 9], (1, 9), *(np.array([1, 9], t) for t in ("i4", ">i8", "u1", "u8"))])
def test_ordinary_integers(counter, ids):
    counter.reset()
    np.testing.assert_allclose(counter(ids), TABLE[1] + TABLE[9], atol=1e-6)


def test_ordinary_tensors(layer):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    for given in (x.T.contiguous().T, x.bfloat16(), x.clone().requires_grad_(), (x * -1j).conj().imag):
        expected = programs.layer_result(np.array(given.tolist(), "f"))
        torch.testing.assert_close(layer(given), torch.from_numpy(expected))
    with pytest.raises(rushlight.Error, match="input 0 cannot be read"):
        layer(x.to("meta"))


def test_a_result_outlives_later_calls(layer):
    first = layer(X)
    layer(-X)
    np.testing.assert_allclose(first, programs.layer_result(X), atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "match"),
    [
        ([], "takes 1 input.*given 0"),
        ([[1], [2]], "takes 1 input.*given 2"),
        ([[[1]]], "input 0 .* must have rank 1"),
        ([[1] * 5], "input 0 .* dimension 0 must be from 0 to 4"),
        ([np.ones(2, "f")], "input 0 has dtype float32, but must be int64"),
        ([[True]], "input 0 has dtype bool"),
        ([["1"]], "input 0 has dtype"),
        ([None], "input 0 has dtype object"),
        ([[[1], [2, 3]]], "input 0 cannot be read as an array"),
        ([[3, 10]], "input 0 holds the index 10"),
        ([[-1]], "input 0 holds the index -1"),
        ([[2**32 + 1]], "4294967297"),
        ([np.array([2**63], "u8")], "do not fit"),
    ],
)
def test_a_bad_call_leaves_the_state_alone(counter, inputs, match):
    counter.reset()
    counter([2])
    with pytest.raises(rushlight.Error, match=match):
        counter(*inputs)
    np.testing.assert_allclose(counter([3]), TABLE[2] + TABLE[3], atol=1e-6)


def test_a_float64_beyond_float32_is_not_made_infinite(layer):
    with pytest.raises(rushlight.Error, match="do not fit"):
        layer(np.full((1, 8), 1e300))


def test_each_axis_is_held_to_its_own_bound(device):
    program = from_ir(lambda x: x + 1, device, (dim("rows", 4), dim("columns", 4)))
    with pytest.raises(rushlight.Error, match="dimension 1 must be from 0 to 4"):
        program(np.zeros((2, 6)))


def test_a_cache_fills_exactly_and_no_further(device):
    def append(update, position):
        cache = ir.State("cache", (1, 4), DType.F32)()
        written = ir.write(cache, update, 1, ir.host_element(position, 0))
        return [written + 0], {cache: written}

    program = from_ir(append, device, (1, dim("length", 4)), ((1,), DType.I64))
    program([[1, 2, 3]], [0])
    for position, match in [(3, "cache"), (-1, "must be from 0"), (2**40, "must be from 0")]:
        with pytest.raises(rushlight.Error, match=match):
            program([[8, 9]], [position])
    assert program([[4]], [3]).tolist() == [[1, 2, 3, 4]]


def test_an_index_that_goes_wrong_on_the_device_raises_after_the_call(device):
    program = from_ir(lambda ids: ir.take(ir.constant(TABLE), ids * 2), device, ((2,), DType.I64))
    with pytest.raises(rushlight.Error, match="index is out of range"):
        program([1, 5])
    np.testing.assert_array_equal(program([1, 4]), TABLE[[2, 8]])


def test_int64_is_exact_or_raises(device):
    program = from_ir(lambda x: x * x - 1, device, ((1,), DType.I64))
    for too_large in (2**32 + 5, 2**16):
        with pytest.raises(rushlight.Error, match="32-bit range"):
            program([too_large])
    result = program([46_340])
    assert (result.dtype, result.tolist()) == (np.int64, [46_340**2 - 1])


def test_a_mask_is_not_taken_for_output_indices(device):
    method = programs.from_ir(lambda x: ([x + 1, x + 2],), device, (1,)).load_method("forward")
    for outputs in ([True, True], np.array([True, True]), np.array(0)):
        with pytest.raises(rushlight.Error, match="outputs must list indices"):
            method.execute([[1]], outputs=outputs)
    assert method.execute([[1]], outputs=np.array([1])) == [None, 3]
