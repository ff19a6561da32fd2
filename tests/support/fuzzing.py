"""Fuzz targets for the readers and the planner, and the mutations that CI feeds them.

Coverage-guided, with `pip install atheris`; any further files named are added to the seeds:

    python -m tests.support.fuzzing pte|ptd|vk00 CORPUS_FOLDER [SEED ...] -max_total_time=600
"""

import contextlib
import inspect
import math
import random
import re
import struct
import sys
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["rushlight"]):
        import rushlight.api.load

import numpy as np

import rushlight
from rushlight.api.load import read_model
from rushlight.formats.flatbuffer import pick
from rushlight.formats.records import Tensor
from rushlight.formats.vk00 import read_delegate
from rushlight.ops import LOWERINGS
from rushlight.plan.profile import BASELINE
from tests.support import programs
from tests.support.pte_writer import Delegate, Method, pte

VAST = 1 << 27
_DTYPES = ["float32", "float16", "int32", "int64", "bool", "int8", "uint8"]
_EDGES = [0, 1, 2, 3, 4, 7, 16, 17, 255, 65536, 2**24, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]


def plan(program: bytes, *data: bytes):
    """Read and plan a program, and encode its weights: all that a load does without a device."""
    planned, weights = read_model(program, data, "f16", "f32").compile(BASELINE)
    for buffer in planned.buffers:
        if buffer.key is not None and buffer.size < 1 << 24:
            assert sum(piece.nbytes for piece in weights[buffer.key]()) <= buffer.size
    return planned


def plan_with_weights(weights: bytes):
    return plan(_NEEDS_WEIGHTS, weights)


def plan_delegate(blob: bytes):
    return plan(around(blob))


def around(blob: bytes) -> bytes:
    """A program that calls a delegate as it asks to be called, so that its graph is reached."""
    delegate, method = read_delegate("", memoryview(blob), {}), Method()

    def declare(position, make):
        record = pick(delegate.values, position, "value")
        if not isinstance(record, Tensor) or max(record.shape, default=0) >= 2**31:
            return None
        return make(record.shape, record.dtype.value, dynamic=len(blob) % 8 == 0)

    inputs = [declare(position, method.input) for position in delegate.inputs]
    outputs = [declare(position, method.tensor) for position in delegate.outputs]
    method.delegates.append(("VulkanBackend", blob))
    method.instruct(2, 0, [*inputs, *outputs])
    return pte(forward=method.returns(*outputs))


def random_call(op: str, generator: random.Random, *, text: str = "text", vast: bool = False) -> bytes:
    """A delegate with one call of `op`, whose arguments are mostly of the kinds that its lowering names.

    With `vast`, many tensors have an axis of VAST elements, which costs the file nothing.
    """
    graph, choose = Delegate(), generator.choice
    rank, size = generator.randint(0, 4), choose([1, 2, 4, 8])
    usual = "float32" if generator.random() < 0.7 else choose(_DTYPES)

    def rarely(odd, plain):
        return choose(odd) if generator.random() < 0.12 else plain

    def integer():
        return rarely([-1, -2, -5, 3, 100, 2**20, 2**31, 2**63 - 1, -(2**63)], choose([0, 1, 1, 2, size]))

    def real():
        return rarely([math.inf, -math.inf, math.nan, 1e300, -1e-300, -2.5], choose([0.0, 0.5, 1.0, 2.0]))

    def tensor():
        shape = [rarely([0, 1, 3], size) for _ in range(rarely(range(6), choose([rank, rank, 1])))]
        dtype = rarely(_DTYPES, usual)
        if vast and shape and generator.random() < 0.6:
            return vast_tensor(len(shape), dtype)
        return (
            graph.constant(np.ones(shape, dtype)) if generator.random() < 0.3 else graph.input(shape, dtype)
        )

    def vast_tensor(axes, dtype):
        shape = [1] * axes
        shape[generator.randrange(axes)] = VAST
        if generator.random() < 0.5:
            return graph.input(shape, dtype)
        one = graph.constant(np.ones([1] * axes, dtype))
        return graph.call("aten.expand_copy.default", one, shape, False, shape=shape, dtype=dtype)

    makers = {
        r"(Sequence|list)\[Value": lambda: [tensor() for _ in range(generator.randint(1, 3))],
        r"Sequence|list|Shape": lambda: [integer() for _ in range(choose([0, 1, 2, 2, rank]))],
        r"Value|Operand": tensor,
        r"int|Size": integer,
        r"float|Number": real,
        r"bool": lambda: choose([False, True]),
        r"str": lambda: choose([text, "none", "tanh", "floor", "trunc", "relu"]),
        r"": lambda: None,
    }
    arguments = []
    for parameter in inspect.signature(LOWERINGS[op].function).parameters.values():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            kind = choose(str(parameter.annotation).split(" | "))
            make = next(maker for pattern, maker in makers.items() if re.match(pattern, kind))
            arguments.append(rarely([*makers.values(), lambda: text, lambda: text], make)())
    return graph.returns(graph.call(op, *arguments, shape=(), dtype=rarely(_DTYPES, usual))).blob()


_NEEDS_WEIGHTS = programs.layer(external=True)
TARGETS = {"pte": plan, "ptd": plan_with_weights, "vk00": plan_delegate}


def seeds(target: str) -> list[bytes]:
    """Valid inputs for a target."""
    if target == "ptd":
        return [programs.layer_weights()]
    if target == "pte":
        return [programs.layer(), programs.counter()]
    return [programs.layer_delegate().blob()]


def mutate(data: bytes, generator: random.Random, places: list[int]) -> bytes:
    """Change up to three of the words at `places`, or now and then cut the file short."""
    changed = bytearray(data)
    if generator.random() < 0.03:
        return data[: generator.randrange(len(data))]
    for place in generator.choices(places, k=generator.randint(1, 3)):
        [word] = struct.unpack_from("<I", data, place)
        [other] = struct.unpack_from("<I", data, generator.choice(places))
        nearby, flipped = word + generator.randint(-4, 4), word ^ 1 << generator.randrange(32)
        value = generator.choice([nearby, nearby, flipped, other, generator.choice(_EDGES)])
        struct.pack_into("<I", changed, place, value % 2**32)
    return bytes(changed)


def small_words(data: bytes) -> list[int]:
    """Where the sizes, indices and offsets lie. Changing a weight or a letter would show little."""
    words = np.frombuffer(data, "<i4", len(data) // 4)
    return (np.flatnonzero((words > -(1 << 16)) & (words < 1 << 16)) * 4).tolist()


def _fuzz(target: str, corpus: str, *arguments: str) -> None:
    def attempt(data: bytes) -> None:
        with contextlib.suppress(rushlight.Error):
            TARGETS[target](data)

    def mutator(data: bytes, most: int, seed: int) -> bytes:
        places = small_words(data)
        return (
            mutate(data, random.Random(seed), places) if places and seed % 4 else atheris.Mutate(data, most)
        )

    Path(corpus).mkdir(parents=True, exist_ok=True)
    others = [Path(name).read_bytes() for name in arguments if not name.startswith("-")]
    if target == "vk00":
        others += [random_call(op, random.Random(op)) for op in LOWERINGS]
    for number, seed in enumerate([*seeds(target), *others]):
        Path(corpus, f"seed{number}").write_bytes(seed)
    flags = ["-timeout=30", "-rss_limit_mb=1024", *(name for name in arguments if name.startswith("-"))]
    atheris.Setup([sys.argv[0], corpus, *flags], attempt, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])
