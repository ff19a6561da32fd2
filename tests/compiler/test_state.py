"""Writing in place never changes what anything else reads."""

import numpy as np

from rushlight import ir
from rushlight.core.dtypes import DType
from tests.support.graphs import Loaded, open_device, randn


def stateful(function):
    """`function(x, a, b)` returns its outputs and the new values of the two states."""

    def build(trace):
        a, b = (
            ir.State(name, (4, 3), DType.F32, lambda s=seed: randn(4, 3, seed=s))()
            for seed, name in enumerate("ab")
        )
        outputs, new_a, new_b = function(trace.input((1, 3), DType.F32), a, b)
        return trace.finish(outputs, {old: new for old, new in ((a, new_a), (b, new_b)) if old is not new})

    return Loaded(ir.trace(build), open_device("cpu"))


def check_three_calls(loaded):
    return [len(loaded.check(randn(1, 3, seed=seed))) for seed in range(3)][-1]


def test_a_write_whose_old_value_is_dead_needs_no_copy():
    def step(x, a, b):
        written = ir.write(a, x, 0, 2)
        return [written * 2], written, b

    assert check_three_calls(stateful(step)) == 2


def test_the_old_value_can_be_read_after_a_write():
    def step(x, a, b):
        written = ir.write(a, x, 0, 2)
        return [written - a, a], written, b

    assert check_three_calls(stateful(step)) > 2


def test_a_write_that_is_not_kept_leaves_the_state_and_the_input_alone():
    def step(x, a, b):
        return [ir.write(a, x, 0, 1), ir.write(x, ir.narrow(a, 0, 1, 1), 0, 0), x], a, b

    assert check_three_calls(stateful(step)) >= 4


def test_states_can_swap():
    assert check_three_calls(stateful(lambda x, a, b: ([a + x], b, a))) == 5


def test_reset_restores_the_start():
    loaded = stateful(lambda x, a, b: ([a + x], a + x, b))
    x = np.ones((1, 3), np.float32)
    [first] = loaded.executable.submit("forward", [x]).result()
    [second] = loaded.executable.submit("forward", [x]).result()
    loaded.executable.reset()
    np.testing.assert_allclose(second, first + 1)
    np.testing.assert_array_equal(loaded.executable.submit("forward", [x]).result()[0], first)
