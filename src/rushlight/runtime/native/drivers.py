"""The GPU drivers that a process loads: starting them early, keeping them quiet, and forks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# This import edits the environment, which can crash a driver that reads it on another thread. So it is first.
import numpy  # noqa: F401

from rushlight.core.errors import DeviceError
from rushlight.core.workers import Workers

_driver_process: int | None = None
_stderr_lock = threading.Lock()


@contextlib.contextmanager
def loading_drivers() -> Iterator[None]:
    """Load the drivers on a thread while the block imports a WebGPU library, which takes about as long."""
    claim_drivers()
    with Workers(1, "drivers") as pool:
        pool.submit(_load_vulkan_drivers)  # Where this fails, the library finds its drivers by itself.
        yield


@cache
def _load_vulkan_drivers() -> None:
    """To list the extensions, Vulkan's loader on Linux loads every driver, and it keeps them loaded."""
    if sys.platform == "linux":
        loader, count = ctypes.CDLL("libvulkan.so.1"), ctypes.c_uint32()
        with quiet_drivers():
            loader.vkEnumerateInstanceExtensionProperties(None, ctypes.byref(count), None)


def claim_drivers() -> None:
    """Refuse to touch a driver that the parent process started: the call would hang."""
    global _driver_process
    _driver_process = _driver_process or os.getpid()
    if is_forked():
        raise DeviceError('the GPU cannot be used after a fork; start processes with the "spawn" method')


def is_forked() -> bool:
    return _driver_process not in (None, os.getpid())


def _disown_inherited_objects() -> None:
    """Freeing a WebGPU object waits for the driver's threads. A forked child has none, and would hang."""
    for name in ("wgpu", "wgpudawn"):
        if is_forked() and (api := sys.modules.get(name)):
            api.GPUObjectBase.__del__ = api.GPUAdapter.__del__ = lambda _: None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_inherited_objects)


@contextlib.contextmanager
def quiet_drivers() -> Iterator[None]:
    """Hide what drivers print to stderr while they look for a display. RUSHLIGHT_DEBUG shows it."""
    if os.environ.get("RUSHLIGHT_DEBUG") or sys.__stderr__ is None:
        yield
        return
    with _stderr_lock, Path(os.devnull).open("wb") as sink:
        saved = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
