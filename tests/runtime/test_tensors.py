"""Tensors that stay on the device."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from tests.support import programs


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.I4])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7)])
def test_a_tensor_comes_back_as_it_went(dtype, shape, device):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype.numpy).T
    tensor = device.tensor(array)
    assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_results_pass_between_programs_and_outlive_them(device):
    with rushlight.load(programs.layer(), device=device) as layer:
        results = [layer(device.tensor(programs.rows(count))) for count in (5, 2, 0)]
    shift = programs.from_ir(lambda x, y: x + y, device, (2, 5), (5,))
    shifted = shift(results[1], programs.BIAS)
    assert isinstance(shifted, rushlight.Tensor)
    for result, count in zip(results, (5, 2, 0), strict=True):
        np.testing.assert_allclose(result, programs.layer_result(programs.rows(count)), atol=1e-5)
    np.testing.assert_array_equal(shifted, results[1].numpy() + programs.BIAS)


def test_a_loop_holds_only_the_tensors_that_it_names():
    with rushlight.Device() as device:
        double = programs.from_ir(lambda x: x * 2, device, (1000,))
        double(device.tensor(np.ones(1000)))
        before, x = device.stats.live_bytes, device.tensor(np.ones(1000))
        for _ in range(10):
            x = double(x)
        assert set(x.numpy()) == {1024}
        assert device.stats.live_bytes == before + 4000
        del x
        assert device.stats.live_bytes == before


def test_outputs_may_be_skipped_repeated_or_literal(device):
    program = programs.from_ir(lambda x: ([x + 1, x + 1, x * 3], {}, {3: "text"}), device, (2,))
    first, second, skipped, literal = program.load_method("forward").execute(
        [device.tensor([1.0, 2])], [0, 1, 3]
    )
    assert (first.numpy().tolist(), second.numpy().tolist(), skipped, literal) == (
        [2, 3],
        [2, 3],
        None,
        "text",
    )


def test_the_host_reads_a_tensor_that_gives_a_position(device):
    def pick(x, position):
        return ir.positions(x, 0, ir.host_element(position, 0), 1)

    program = programs.from_ir(pick, device, (3,), ((), DType.I64))
    assert program([5, 6, 7], device.tensor(2)).numpy().tolist() == [7]


def test_an_id_outside_its_table_is_an_error(device):
    with rushlight.load(programs.counter(), device=device) as counter:
        np.testing.assert_array_equal(counter(device.tensor(np.array([9], np.int32))), programs.TABLE[9])
        for index in (10, -1):
            with pytest.raises(rushlight.Error, match="out of range"):
                counter(device.tensor([index]))


def test_a_tensor_that_does_not_suit_its_input_is_refused(device):
    layer = rushlight.load(programs.layer(), device=device)
    with rushlight.Device() as other:
        foreign = other.tensor(programs.rows())
    refusals = {
        "on another device": foreign,
        "Tensor of float16, but must be float32": device.tensor(programs.rows().astype(np.float16)),
        "must be from 0 to 6": device.tensor(programs.rows(7)),
    }
    for message, tensor in refusals.items():
        with pytest.raises(rushlight.Error, match=message):
            layer(tensor)
    with pytest.raises(rushlight.Error, match="device is closed"):
        foreign.numpy()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["a"], "cannot hold"),
        ([[1], [1, 2]], "cannot be read"),
        ([2**40], "32-bit"),
        ([1e300], "becomes inf"),
    ],
)
def test_what_the_device_cannot_hold_is_refused(value, message, device):
    with pytest.raises(rushlight.Error, match=message):
        device.tensor(value)
