"""Opening, sharing, exhausting, losing and closing devices."""

import gc
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.runtime.native import commands
from tests.support import programs
from tests.support.processes import PATIENCE, output_of
from tests.support.programs import from_ir

LAYER = programs.layer()


def check(program, count=3):
    x = programs.rows(count)
    np.testing.assert_allclose(program(x), programs.layer_result(x), atol=1e-5)


@pytest.fixture
def own():
    """A device that the test may ruin."""
    with rushlight.Device(memory_limit=1 << 20) as device:
        yield device


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"adapter": 0.5}, "adapter must be a name or a number"),
        ({"adapter": True}, "adapter must be a name or a number"),
        ({"adapter": "abacus"}, "no adapter is named 'abacus'; there is "),
        ({"profile": "quick"}, "profile must be"),
        ({"profile": []}, "profile must be"),
        ({"library": "cuda"}, "library must be"),
        ({"limits": [1]}, "limits must be a dict"),
        ({"limits": {"speed": 1}}, "'speed' is not a limit"),
        ({"limits": {"max-storage-buffer-binding-size": 1 << 60}}, "must be from 1024 to"),
        ({"memory_limit": 0}, "memory_limit must be"),
    ],
)
def test_bad_options(options, match):
    with pytest.raises(rushlight.Error, match=match):
        rushlight.Device(**options)


def test_a_plan_over_the_memory_limit_allocates_nothing(own):
    with pytest.raises(rushlight.Error, match=r"out of GPU memory: this needs 2\.0 MiB"):
        from_ir(lambda x: x + 1, own, (1 << 18,))
    assert (own.stats.buffers_created, own.stats.live_bytes) == (0, 0)
    check(rushlight.load(LAYER, device=own))


def test_a_software_adapter_is_not_asked_for_more_than_the_machine_has(device):
    if not device._gpu.adapter.is_software:
        pytest.skip("A GPU's driver refuses by itself.")
    with pytest.raises(rushlight.Error, match="out of GPU memory"):
        device._gpu.reserve(1 << 50)


def test_a_failed_allocation_frees_the_rest(own, monkeypatch):
    with own._gpu.in_use():
        gpu, create = own._gpu, own._gpu.handle.create_buffer

    def fail_the_third(**options):
        if gpu.stats.buffers_created == 2:
            raise gpu.adapter.library.api.GPUValidationError("Not enough memory left")
        return create(**options)

    with monkeypatch.context() as patch, pytest.raises(rushlight.Error, match=r"out of GPU memory.*smaller"):
        patch.setattr(gpu.handle, "create_buffer", fail_the_third)
        rushlight.load(LAYER, device=own)
    assert own.stats.live_bytes == 0
    check(rushlight.load(LAYER, device=own))


def test_a_device_that_fails_to_open_says_so_at_the_first_load(device, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Not enough memory left")

    with monkeypatch.context() as patch:
        patch.setattr(type(device._gpu.adapter.library), "request_device", refuse)
        late = rushlight.Device(library=device._gpu.adapter.library.name)
        with pytest.raises(rushlight.Error, match="out of GPU memory"):
            rushlight.load(LAYER, device=late)
    with late:
        check(rushlight.load(LAYER, device=late))


def test_a_device_may_be_closed_while_it_opens():
    for _ in range(5):
        with rushlight.Device() as brief:
            pass
        with pytest.raises(rushlight.Error, match="the device is closed"):
            rushlight.load(LAYER, device=brief)


def test_use_after_close(own):
    with rushlight.load(LAYER, device=own) as closed:
        method = closed.load_method("forward")
    for use in (closed.reset, lambda: check(closed), lambda: method.execute([programs.rows()])):
        with pytest.raises(rushlight.Error, match="the program is closed"):
            use()
    orphan = rushlight.load(LAYER, device=own)
    own.close()
    for use in (lambda: check(orphan), lambda: rushlight.load(LAYER, device=own)):
        with pytest.raises(rushlight.Error, match="the device is closed"):
            use()
    for again in (closed, orphan, own):
        again.close()
    assert own.stats.live_bytes == 0


def test_a_dropped_program_frees_its_memory_without_waiting_for_the_device(own):
    held = [rushlight.load(LAYER, device=own)]
    with own._gpu.in_use():  # As during a load, whose compiling threads may collect garbage.
        collector = threading.Thread(target=lambda: (held.clear(), gc.collect()))
        collector.start()
        collector.join(PATIENCE)
        assert not collector.is_alive()
    rushlight.load(LAYER, device=own).close()
    assert own.stats.live_bytes == 0


def libraries():
    """Dawn takes no adapter from Debian 12's lavapipe, so it runs on the SwiftShader that Chromium brings."""
    chromium = Path(shutil.which("chromium") or "/absent").resolve()
    places = [chromium.parent, chromium.parent.parent / "lib" / "chromium"]
    found = [icd for place in places if (icd := place / "vk_swiftshader_icd.json").exists()]
    needed = pytest.mark.skipif(not found, reason="Chromium's SwiftShader is not installed.")
    return [
        ("wgpu", {}),
        pytest.param("dawn", {"VK_ICD_FILENAMES": "".join(map(str, found[:1]))}, marks=needed),
    ]


PRELUDE = """
import os, sys, rushlight
from tests.support import programs

def attempt(action):
    try:
        print(action().shape, flush=True)
    except rushlight.Error as error:
        print(error, flush=True)

def load():
    device = rushlight.Device(library=sys.argv[1])
    return device, rushlight.load(programs.layer(), device=device)

device, program = load()
program(programs.rows())
"""


@pytest.mark.parametrize(("library", "environment"), libraries())
def test_a_lost_device_raises_and_a_new_one_works(library, environment):
    script = """
device._gpu.handle.destroy()
attempt(lambda: program(programs.rows()))
attempt(lambda: program(programs.rows()))
attempt(lambda: rushlight.load(programs.layer(), device=device)(programs.rows()))
program.close()
attempt(lambda: load()[1](programs.rows()))
"""
    *failures, recovered = output_of("-c", PRELUDE + script, library, **environment).splitlines()
    assert ["make a new Device" in failure for failure in failures] == [True] * 3, failures
    assert recovered == "(3, 5)"


@pytest.mark.parametrize(("library", "environment"), libraries())
def test_an_error_is_raised_only_on_the_thread_that_caused_it(library, environment):
    script = """
from concurrent.futures import ThreadPoolExecutor

gpu = device._gpu
sys.setswitchinterval(1e-6)

def fails(source):
    try:
        gpu.handle.create_shader_module(code=source)
    except gpu.adapter.library.api.GPUError:
        return True
    return False

with ThreadPoolExecutor(8) as pool:
    print(list(pool.map(fails, ["nonsense", "const a = 1;"] * 1000)) == [True, False] * 1000)
"""
    assert output_of("-c", PRELUDE + script, library, **environment).split() == ["True"]


@pytest.mark.slow
@pytest.mark.parametrize(("library", "environment"), libraries())
def test_threads_open_devices_and_survive_a_bad_shader(library, environment):
    script = """
from concurrent.futures import ThreadPoolExecutor
from rushlight.plan.schema import Shader

def work(_):
    own = load()[1]
    return {own(programs.rows()).tobytes() for _ in range(50)}

with ThreadPoolExecutor(3) as pool:
    print(set().union(*pool.map(work, range(3))) == {program(programs.rows()).tobytes()})

def compile(source):
    with device._gpu.in_use(), device._gpu.pipelines.compiling([Shader("bad", source, 1, ())]):
        pass

for source in ("nonsense", "override THREADS: u32; @compute @workgroup_size(THREADS) fn other() {}"):
    attempt(lambda: compile(source))
attempt(lambda: program(programs.rows()))
"""
    agreed, *failures, after = output_of("-c", PRELUDE + script, library, **environment).splitlines()
    assert [failure.startswith("the GPU failed") for failure in failures] == [True] * 2
    assert (agreed, after) == ("True", "(3, 5)")


@pytest.mark.slow
def test_a_lost_default_device_is_replaced():
    script = """
shared = rushlight.load(programs.layer())
shared._executable.gpu.handle.destroy()
attempt(lambda: shared(programs.rows()))
attempt(lambda: rushlight.load(programs.layer())(programs.rows()))
"""
    failure, recovered = output_of("-c", PRELUDE + script, "wgpu").splitlines()
    assert ("lost" in failure, recovered) == (True, "(3, 5)")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork.")
@pytest.mark.parametrize(("library", "environment"), libraries())
def test_a_forked_child_raises_and_exits(library, environment):
    script = """
if os.fork() == 0:
    import gc, signal
    signal.alarm(20)
    attempt(lambda: program(programs.rows()))
    attempt(load)
    attempt(lambda: rushlight.load(programs.layer()))
    program.close()
    device.close()
    del program, device
    gc.collect()
    os._exit(0)  # As multiprocessing does. Mesa's own exit handlers do not survive a fork.
print(os.wait()[1])
attempt(lambda: program(programs.rows()))
"""
    *failures, status, parent = output_of("-c", PRELUDE + script, library, **environment).splitlines()
    assert ['"spawn"' in failure for failure in failures] == [True] * 3
    assert (status, parent) == ("0", "(3, 5)")


def test_ctrl_c_ends_a_wait_and_the_next_call_is_right(own, monkeypatch):
    program, read = rushlight.load(LAYER, device=own), own._gpu.commands.read

    def never_finish(staging, size):
        read(staging, size)
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        return lambda: None

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own._gpu.commands, "read", never_finish)
        check(program, 5)
    check(program, 2)


def test_threads_share_a_device_and_a_program(own):
    shared = rushlight.load(LAYER, device=own)

    def work(number):
        with rushlight.load(LAYER, device=own) as private:
            for call in range(40):
                check(private if call % 4 == 0 else shared, 1 + (number + call) % programs.MOST_ROWS)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_lose_no_update_of_state(own):
    def count(x):
        total = ir.State("total", (1,), DType.F32)()
        return [total + x], {total: total + x}

    program = from_ir(count, own, (1,))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: program([1]).item(), range(100))) == list(range(1, 101))


def test_closing_under_a_running_thread_raises_there(own):
    program, running = rushlight.load(LAYER, device=own), threading.Event()

    def work():
        while True:
            check(program)
            running.set()

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        running.wait(PATIENCE)
        program.close()
        with pytest.raises(rushlight.Error, match="the program is closed"):
            worker.result()


def test_the_public_api_stands_in_when_the_private_one_has_changed(device, monkeypatch):
    def changed(*_):
        raise AttributeError("_internal")

    with device._gpu.in_use():
        assert isinstance(device._gpu.commands, commands.RawCommands)
    monkeypatch.setattr(commands, "RawCommands", changed)
    with rushlight.Device() as fallback:
        layer, counter = (rushlight.load(data, device=fallback) for data in (LAYER, programs.counter()))
        assert isinstance(fallback._gpu.commands, commands.PublicCommands)
        for count in (6, 1, 0, 6):
            check(layer, count)
        counter([1])
        np.testing.assert_allclose(counter([2, 3]), programs.TABLE[1:4].sum(0), atol=1e-6)
