import numpy as np
import pytest

import rushlight
from rushlight import ir
from tests.support.graphs import Loaded, dim, graph_of, open_device


def test_large_and_small_inputs_take_turns_without_new_buffers():
    device = open_device("cpu")
    loaded = Loaded(graph_of(lambda x, y: x - y, *[(dim("n", 1_200_000),)] * 2), device)
    created = []
    for size in (7, 1_200_000, 1_100_001, 7):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(loaded.executable.submit("forward", [3 * x, x]).result()[0], 2 * x)
        created.append(device.stats.buffers_created)
    assert len(set(created)) == 1


@pytest.mark.parametrize("step", ["map_to_write", "unmap"])
def test_a_large_input_that_ctrl_c_cut_short_spoils_no_later_call(step, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = np.arange(1_200_000, dtype=np.float32)
    executable = Loaded(graph_of(lambda x: x + 1, x.shape), open_device("cpu")).executable
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executable.gpu.commands, step, interrupt)
        executable.submit("forward", [-x])
    np.testing.assert_array_equal(executable.submit("forward", [x]).result()[0], x + 1)


def test_large_uploads_need_no_room_beyond_the_plan():
    weight, x = np.random.default_rng(0).integers(0, 1000, (2, 1_200_000)).astype(np.float32)
    with rushlight.Device(memory_limit=20 << 20) as device:
        loaded = Loaded(graph_of(lambda x: x - ir.constant(weight), x.shape), device)
        np.testing.assert_array_equal(loaded.executable.submit("forward", [x]).result()[0], x - weight)


def test_a_weight_and_an_input_that_go_up_in_pieces():
    weight, x = np.random.default_rng(0).integers(0, 1000, (2, 9_000_001)).astype(np.float32)
    device = open_device("cpu")
    before = device.stats.live_bytes
    loaded = Loaded(graph_of(lambda x: x - ir.constant(weight), x.shape), device)
    assert device.stats.live_bytes - before < loaded.executable.plan.nbytes + 1024
    np.testing.assert_array_equal(loaded.executable.submit("forward", [x]).result()[0], x - weight)
