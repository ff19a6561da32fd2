"""Weights arrive whole, however they are cut into pieces, slices and batches."""

import numpy as np
import pytest

import rushlight
from rushlight.plan.schema import Buffer, Plan, Role
from rushlight.plan.storage import Storage
from rushlight.runtime.executor import Executable
from rushlight.runtime.native import commands

MEBIBYTE = 1 << 20
# Pieces that end inside an aligned block, span batches, and share one.
SIZES = [[4], [12, 0, 20], [21 * MEBIBYTE + 4, 8, 13 * MEBIBYTE - 4], *[[MEBIBYTE + 4]] * 20]


def load(gpu, weights):
    buffers = [Buffer(Role.CONSTANT, Storage.U8.nbytes(sum(sizes)), str(i)) for i, sizes in enumerate(SIZES)]
    return Executable(gpu, Plan(gpu.profile, tuple(buffers), (), {}), weights)


def noise(number):
    return [np.frombuffer(np.random.default_rng([number, n]).bytes(n), np.uint8) for n in SIZES[number]]


WEIGHTS = {str(number): lambda number=number: noise(number) for number in range(len(SIZES))}


@pytest.mark.parametrize("spare", [1, 17, 64], ids=["queued", "one staging buffer", "two"])
@pytest.mark.parametrize("recording", ["RawCommands", "PublicCommands"])
def test_every_byte_lands_in_its_place(spare, recording, monkeypatch):
    if recording == "PublicCommands":
        monkeypatch.setattr(commands, "RawCommands", lambda _, device: commands.PublicCommands(device))
    with rushlight.Device(memory_limit=sum(map(sum, SIZES)) + spare * MEBIBYTE) as device:
        loaded = load(device._gpu, WEIGHTS)
        assert device.stats.live_bytes < loaded.plan.nbytes + 1024
        for number, buffer in enumerate(loaded.buffers):
            expected = np.concatenate(noise(number)).tobytes().ljust(buffer.size, b"\0")
            with device._gpu.in_use():
                is_whole = bytes(device._gpu.handle.queue.read_buffer(buffer)) == expected
            assert is_whole, number


@pytest.mark.parametrize("failure", [KeyboardInterrupt, rushlight.Error])
def test_a_load_that_fails_halfway_frees_everything(failure):
    def fail():
        raise failure

    with rushlight.Device() as device:
        with pytest.raises(failure):
            load(device._gpu, WEIGHTS | {"5": fail})
        assert device.stats.live_bytes == 0
        assert len(load(device._gpu, WEIGHTS).buffers) == len(SIZES)


def test_a_failure_on_the_host_is_not_blamed_on_the_gpu(device):
    def fail():
        raise RuntimeError("cannot allocate memory")

    with pytest.raises(rushlight.Error, match="on the host: cannot allocate"):
        load(device._gpu, WEIGHTS | {"0": fail})
