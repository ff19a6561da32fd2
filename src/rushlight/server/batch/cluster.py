"""Answering lines on Ray Data, with an actor for each GPU. Only the driver reads and writes files."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack
from operator import attrgetter
from typing import Any

from rushlight.core.errors import DeviceError, Error
from rushlight.runtime.adapters import all_adapters, choose_adapter
from rushlight.server.batch.lines import Line, Result
from rushlight.server.batch.local import answer_lines
from rushlight.server.catalog import Catalog

OpenCatalog = Callable[[str | int], AbstractContextManager[Catalog]]
"""Loads the models on an adapter."""

# A block is what an actor is given at a time, and what is done again if it dies. Its last few requests leave
# the GPU half idle, so it should be much longer than the sequences of one step.
_LONGEST_BLOCK = 256
_FEWEST_BLOCKS_EACH = 4


def answer_on_ray(
    lines: Iterable[Line], address: str, open_catalog: OpenCatalog, adapter: str | None, library: str | None
) -> Generator[Result]:
    """`adapter` replaces the card that Ray chooses for each actor."""
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise Error(f"cannot join Ray at {address}: {error}") from error
    try:
        if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
            raise Error("Ray knows of no GPU; start each node with `ray start --num-gpus N`")
        waiting = list(lines)
        size = min(_LONGEST_BLOCK, math.ceil(len(waiting) / (gpus * _FEWEST_BLOCKS_EACH)))
        blocks = [{"lines": json.dumps(waiting[at : at + size])} for at in range(0, len(waiting), size)]
        del waiting
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        outcomes = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
            _Actor,
            fn_constructor_args=(open_catalog, adapter, library),
            batch_size=1,
            num_gpus=1,
            compute=ray.data.ActorPoolStrategy(size=min(gpus, len(blocks)), max_tasks_in_flight_per_actor=2),
        )
        for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
            for outcome in map(json.loads, batch["outcome"]):
                if isinstance(outcome, str):
                    raise Error(f"a Ray actor failed: {outcome}")
                yield from map(Result._make, outcome)
    except ray.exceptions.RayError as error:
        raise Error(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


class _Actor:
    def __init__(self, open_catalog: OpenCatalog, adapter: str | None, library: str | None) -> None:
        import ray

        self._opened = ExitStack()  # It stays open for as long as the process lives.
        self._failure: str | None = None
        try:
            chosen = adapter_of_gpu(str(ray.get_gpu_ids()[0]), library) if adapter is None else adapter
            self._catalog = self._opened.enter_context(open_catalog(chosen))
        except Error as error:
            self._failure = str(error)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        return {"outcome": [json.dumps(self._answer(block)) for block in batch["lines"]]}

    def _answer(self, block: str) -> list[Result] | str:
        """A failure goes back as its message, which Ray would bury in tracebacks."""
        try:
            return self._failure or list(answer_lines(map(Line._make, json.loads(block)), self._catalog))
        except Error as error:
            return str(error)


def adapter_of_gpu(gpu: str, library: str | None) -> int:
    """The adapter's number for one of Ray's GPU ids. Ray sets CUDA_VISIBLE_DEVICES, which WebGPU ignores.

    A card is listed once for each library and backend, so only those listed as the best one is are counted.
    """
    best, listed_as = choose_adapter(None, library), attrgetter("library.name", "backend", "kind")
    cards = [number for number, each in enumerate(all_adapters()) if listed_as(each) == listed_as(best)]
    if not gpu.isdecimal() or int(gpu) >= len(cards):
        raise DeviceError(
            f"Ray gave it GPU {gpu}, but WebGPU finds {len(cards)} like {best.name} on that node; "
            "check `rushlight devices` there, or give --adapter"
        )
    return cards[int(gpu)]
