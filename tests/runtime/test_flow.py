"""Calls that wait for the device midway: loops that never end, and state that such a call leaves behind."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.program import Program
from rushlight.core.dtypes import DType
from rushlight.ir import control, fourier, linalg
from rushlight.ir.measuring import as_size, read_number, truth
from tests.support.bundles import flow_model
from tests.support.graphs import Loaded, dim, graph_of, randn
from tests.support.interrupts import interrupt_submission
from tests.support.programs import from_ir


def complexes(*numbers):
    return np.array(numbers, np.complex64)


@pytest.fixture(scope="module")
def halve(device):
    with Program(flow_model().load(device._gpu), None) as program:
        yield program.load_method("halve")


def test_ctrl_c_ends_a_loop_and_the_program_goes_on(halve, device):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_submission(patch, device._gpu, 20)
        halve.execute([complexes(math.inf)])
    assert halve.execute([complexes(3 + 1j)])[0] == 2


def test_the_limit_counts_rounds(halve, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_LOOP_LIMIT", "3")
    assert halve.execute([complexes(8 + 1j)])[0] == 3
    with pytest.raises(rushlight.Error, match="within 3 rounds"):
        halve.execute([complexes(9 + 1j)])
    monkeypatch.setenv("RUSHLIGHT_LOOP_LIMIT", "many")
    with pytest.raises(rushlight.Error, match="must be a count of rounds"):
        halve.execute([complexes(1j)])


def test_threads_take_turns(halve):
    with ThreadPoolExecutor(3) as pool:
        rounds = pool.map(lambda n: halve.execute([complexes(2**n + 1j)])[0], range(12))
    assert list(rounds) == list(range(12))


def test_results_can_stay_on_the_device_or_be_left_out(halve, device):
    rounds, z, last = halve.execute([device.tensor(complexes(2 + 2j, 0))], outputs=[1, 2])
    assert (rounds, z.numpy().tolist(), last.numpy().tolist()) == (None, [1 + 1j, 0], [0])


def test_a_call_that_fails_after_writing_state_asks_for_a_reset(device):
    cache = ir.State("cache", (2,), DType.I32)()

    def build(x):
        written = ir.write(cache, x, 0, 0)
        return [ir.iota(as_size(read_number(ir.reduce("sum", written, [0]), 0, 4)))], {cache: written}

    program = from_ir(build, device, ((1,), DType.I32))
    with pytest.raises(rushlight.Error, match="depends on data is 9, but must be from 0 to 4"):
        program([9])
    with pytest.raises(rushlight.Error, match="reset"):
        program([2])
    program.reset()
    assert program([2]).tolist() == [0, 1]


def test_the_interpreter_gives_the_same(device):
    def function(x):
        def body(block, carried):
            row = ir.narrow(block.capture(x), 0, block.round, 1)
            sides = (lambda inner: [inner.capture(row) * 2], lambda inner: [inner.capture(carried[0])])
            [chosen] = control.cond(truth(ir.reduce("sum", row, [0, 1, 2]) > 0), *sides)
            return [carried[0] + chosen, fourier.transform(chosen)]

        looped = control.counted_loop([ir.full((1, 12, 2), 1, DType.F32)], x.shape[0], body)
        factors, _, origins = linalg.eliminate(ir.narrow(x, 1, 0, 2))
        return [*looped, origins, linalg.substitute_rows(factors, factors, upper=False, unit=True)]

    loaded = Loaded(graph_of(function, (dim("rows", 5), 12, 2)), device)
    for rows in (5, 0, 1):
        loaded.check(randn(rows, 12, 2))
