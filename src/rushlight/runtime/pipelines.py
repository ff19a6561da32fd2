"""A device's pipelines and their layouts."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rushlight.plan.schema import Shader
    from rushlight.runtime.gpu import Stats


class Pipelines:
    """Programs on one device share them. The caller holds the device."""

    def __init__(self, device: Any, stats: Stats) -> None:
        self._device = device
        self._stats = stats
        self._compiled: weakref.WeakValueDictionary[Shader, Any] = weakref.WeakValueDictionary()
        self._layouts: dict[tuple[bool, ...], Any] = {}

    @contextmanager
    def compiling(self, shaders: Sequence[Shader]) -> Iterator[list[Future[Any]]]:
        """A pipeline for each shader, compiled on other threads while the block runs, and ready after it."""
        known = {shader: self._compiled.get(shader) for shader in shaders}
        pool = ThreadPoolExecutor(thread_name_prefix="rushlight-shaders")
        try:
            futures = {
                shader: _ready(pipeline)
                if pipeline
                else pool.submit(self._compile, shader, self._layout(shader.writes))
                for shader, pipeline in sorted(known.items(), key=lambda pair: -len(pair[0].source))
            }
            yield [futures[shader] for shader in shaders]
            for shader, future in futures.items():
                self._compiled[shader] = future.result()
                self._stats.pipelines_created += known[shader] is None
        finally:
            pool.shutdown(cancel_futures=True)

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
        """Not the asynchronous call: Dawn takes three times as long over it, and wgpu has none."""
        module = self._device.create_shader_module(label=shader.kernel, code=shader.source)
        return self._device.create_compute_pipeline(
            label=shader.kernel,
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main", "constants": {"THREADS": shader.threads}},
        )


def _ready(pipeline: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(pipeline)
    return future
