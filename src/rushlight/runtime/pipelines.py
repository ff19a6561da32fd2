"""A device's pipelines and their layouts."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rushlight.core.workers import Workers

if TYPE_CHECKING:
    from rushlight.plan.schema import Shader
    from rushlight.runtime.native.libraries import Library
    from rushlight.runtime.stats import Stats

# Threads. Once the driver has cached the shaders, more of them take longer to start than they save.
_COMPILERS = 8


class Pipelines:
    """A cache of pipelines that a device's programs share. Call it inside `Gpu.in_use`."""

    def __init__(self, library: Library, device: Any, stats: Stats) -> None:
        self._library = library
        self._device = device
        self._stats = stats
        self._compiled: weakref.WeakValueDictionary[Shader, Any] = weakref.WeakValueDictionary()
        self._layouts: dict[tuple[bool, ...], Any] = {}

    @contextmanager
    def compiling(self, shaders: Sequence[Shader]) -> Iterator[list[Future[Any]]]:
        """A pipeline for each shader, compiled on other threads while the block runs, and ready after it."""
        longest_first = sorted(dict.fromkeys(shaders), key=lambda shader: -len(shader.source))
        with Workers(_COMPILERS, "shaders") as pool:
            futures = {s: pool.submit(self._compile, s, self._layout(s.writes)) for s in longest_first}
            yield [futures[shader] for shader in shaders]
            for shader, future in futures.items():
                pipeline = future.result()
                self._stats.pipelines_created += shader not in self._compiled
                self._compiled[shader] = pipeline

    def bind(self, writes: tuple[bool, ...], buffers: Sequence[Any]) -> Any:
        return self._device.create_bind_group(
            layout=self._layout(writes),
            entries=[
                {"binding": binding, "resource": {"buffer": buffer, "offset": 0, "size": buffer.size}}
                for binding, buffer in enumerate(buffers)
            ],
        )

    def _layout(self, writes: tuple[bool, ...]) -> Any:
        if writes not in self._layouts:
            kinds = ["uniform", *("storage" if written else "read-only-storage" for written in writes)]
            self._layouts[writes] = self._device.create_bind_group_layout(
                entries=[
                    {"binding": binding, "visibility": "COMPUTE", "buffer": {"type": kind}}
                    for binding, kind in enumerate(kinds)
                ]
            )
        return self._layouts[writes]

    def _compile(self, shader: Shader, layout: Any) -> Any:
        """It blocks, since the asynchronous call takes Dawn three times as long, and wgpu has none."""
        if (known := self._compiled.get(shader)) is not None:
            return known
        source = self._library.dialect(shader.source)
        module = self._device.create_shader_module(label=shader.kernel, code=source)
        return self._device.create_compute_pipeline(
            label=shader.kernel,
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main", "constants": {"THREADS": shader.threads}},
        )
