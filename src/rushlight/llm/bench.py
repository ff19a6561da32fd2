"""Wall-clock prefill and decode rates, with every token delivered to the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rushlight.api.device import Device, gpu_of
from rushlight.llm.engine import Engine
from rushlight.llm.sampling import GREEDY, Sampling
from rushlight.llm.scheduler import Sequence
from rushlight.llm.source import read_source

# An idle GPU lowers its clocks, and takes about this long to raise them.
_WARM_SECONDS = 0.3


@dataclass(frozen=True)
class Workload:
    """What to measure when nobody says."""

    lengths: tuple[int, ...]
    depths: tuple[int, ...]
    tokens: int
    repeats: int

    def within(self, context: int) -> Workload:
        tokens = min(self.tokens, max(1, context // 2))
        lengths = sorted({min(length, context) for length in self.lengths})
        depths = sorted({min(depth, context - tokens) for depth in self.depths})
        return Workload(tuple(lengths), tuple(depths), tokens, self.repeats)


GPU_WORKLOAD = Workload(lengths=(512, 2048), depths=(128, 512, 2048), tokens=128, repeats=7)
SOFTWARE_WORKLOAD = Workload(lengths=(16,), depths=(16,), tokens=4, repeats=3)


def open_engine(
    model: str, *, device: Device | None = None, parallel: int | None = None, **settings: Any
) -> Engine:
    """Whatever `LLM` loads, or a well-known model's shapes with random weights."""
    gpu = gpu_of(device)
    return Engine(gpu, read_source(model, random_shapes=True, **settings).compile(gpu.profile, parallel))


def generate(engine: Engine, prompts: list[list[int]], count: int, **options: Any) -> list[Sequence]:
    """`count` tokens after each prompt, all at once. `options` are those of a `Sequence`."""
    sequences = [Sequence(list(prompt), len(prompt) + count, **options) for prompt in prompts]
    for sequence in sequences:
        engine.add(sequence)
    while unfinished := [s for s in sequences if s.next_token() is not None or not s.has_ended]:
        engine.wait(unfinished)
    return sequences


def prefill_rate(engine: Engine, length: int, *, repeats: int = 7) -> float:
    """Tokens a second, from an empty cache to the first generated token."""
    prompt = random_prompt(engine, length)
    engine.check_prompt(prompt)
    return length / _median(lambda: generate(engine, [prompt], 1, reuses_cache=False), repeats)


def decode_rate(
    engine: Engine,
    depth: int,
    *,
    tokens: int = 128,
    sequences: int = 1,
    sampling: Sampling = GREEDY,
    repeats: int = 7,
) -> float:
    """Tokens a second in all, over `tokens` steps that follow `depth` cached ones in each sequence."""
    engine.check_prompt(random_prompt(engine, sequences * (depth + tokens)))
    prompts = [random_prompt(engine, depth + 1, seed) for seed in range(sequences)]
    generate(engine, prompts, 1)
    return sequences * tokens / _median(lambda: generate(engine, prompts, tokens, sampling=sampling), repeats)


def random_prompt(engine: Engine, length: int, seed: int = 0) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(engine.runner.vocabulary, size=length).tolist()
    return tokens


def _median(work: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    work()  # It may wait for the weights to arrive, which warms nothing.
    warmed = 0.0
    while warmed < _WARM_SECONDS:
        warmed += seconds()
    return statistics.median(seconds() for _ in range(repeats))
