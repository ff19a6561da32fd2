"""Calls that are cut short or refused leave nothing behind."""

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from tests.support.interrupts import interrupt_submission
from tests.support.programs import from_ir


def test_interrupted_and_refused_calls_hold_no_memory(device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    program = from_ir(lambda x: x + 1, device, ((2,), DType.I64))
    program([1, 2])
    warm = device.stats.live_bytes
    for _ in range(3):
        with pytest.raises(rushlight.Error, match="32-bit"):
            program([1, 2**40])
        for step in ("wait", "submit_passes"):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(device._gpu, step, interrupt)
                program([3, 4])
    assert program([5, 6]).tolist() == [6, 7]
    assert device.stats.live_bytes == warm


def test_state_that_ctrl_c_left_half_written_is_refused_until_reset(device, monkeypatch):
    def count(x):
        short, long = (ir.State(f"total {size}", (size,), DType.F32)() for size in (2, 3))
        return [short + x, long + x], {short: short + x, long: long + x}

    program = from_ir(count, device, (1,))
    monkeypatch.setattr(device._gpu, "flops_per_submission", -1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_submission(patch, device._gpu, 3)
        program([1])
    with pytest.raises(rushlight.Error, match=r"half written; call reset\(\)"):
        program([1])
    program.reset()
    assert [total.tolist() for total in program([1])] == [[1, 1], [1, 1, 1]]


def test_outputs_that_share_a_buffer_share_no_memory(device):
    first, second = from_ir(lambda x: ([y := x + 1, ir.reshape(y, (2, 1))],), device, (2,))([1, 2])
    assert first.tolist() == second.ravel().tolist() == [2, 3]
    assert not np.shares_memory(first, second)
