"""Wall-clock prefill and decode rates, with every token delivered to the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.api.device import Device, gpu_of
from rushlight.core.dtypes import float_type
from rushlight.core.errors import InputError
from rushlight.formats.files import File
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.frontends.hf.config import read_config
from rushlight.frontends.hf.random_weights import SHAPES, RandomWeights
from rushlight.frontends.hf.weights import weight_format
from rushlight.llm.decoder import checkpoint_decoder
from rushlight.llm.engine import Engine, load_engine
from rushlight.llm.model import LLM
from rushlight.llm.sampling import Sampling

_GREEDY = Sampling()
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


def has_random_weights(model: str) -> bool:
    return model in SHAPES and not Path(model).exists()


def open_engine(model: str, *, data: Sequence[File] | None, weights: str | None, **settings: Any) -> Engine:
    """Whatever `LLM` loads, or a name in `SHAPES`."""
    if has_random_weights(model):
        if data:
            raise InputError("random weights need no data; leave --data out")
        return random_engine(SHAPES[model], weights=weights or "int4", **settings)
    return LLM(model, data=data, weights=weights, **settings)._engine


def random_engine(
    config: Mapping[str, Any],
    *,
    context: int | None,
    weights: str | None = "int4",
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
) -> Engine:
    """A model with the shapes of a `config.json`, and random weights."""
    gpu, parsed = gpu_of(device), read_config(config)
    dtype = weight_format(weights, parsed.tensors())
    checkpoint = Checkpoint(parsed, dtype, RandomWeights(dtype).read)
    context = context or parsed.default_context
    dtypes = float_type("kv_cache", kv_cache), float_type("precision", precision)
    model = checkpoint_decoder(checkpoint, context, *dtypes, gpu.profile)
    return load_engine(gpu, *model.compile(gpu.profile), context)


def prefill_rate(engine: Engine, length: int, *, repeats: int = 7) -> float:
    """Tokens a second, from an empty cache to the first generated token."""
    prompt = random_prompt(engine, length)

    def seconds() -> float:
        engine.rewind(0)
        started = time.perf_counter()
        next(engine.generate(prompt, 1, _GREEDY))
        return time.perf_counter() - started

    return length / _median(seconds, repeats)


def decode_rate(
    engine: Engine, depth: int, *, tokens: int = 128, sampling: Sampling = _GREEDY, repeats: int = 7
) -> float:
    """Tokens a second, over `tokens` steps that follow `depth` cached ones."""
    prompt = random_prompt(engine, depth + 1)
    engine.check_prompt(random_prompt(engine, depth + tokens))
    next(engine.generate(prompt, 1, sampling))

    def seconds() -> float:
        started = time.perf_counter()
        list(engine.generate(prompt, tokens, sampling))
        return time.perf_counter() - started

    return tokens / _median(seconds, repeats)


def random_prompt(engine: Engine, length: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(0).integers(engine.vocabulary, size=length).tolist()
    return tokens


def _median(seconds: Callable[[], float], repeats: int) -> float:
    warmed = 0.0
    while warmed < _WARM_SECONDS:
        warmed += seconds()
    return statistics.median(seconds() for _ in range(repeats))
