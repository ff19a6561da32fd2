"""Fuzz targets for the readers and the planner, and the mutations that CI feeds them.

Coverage-guided, with `pip install atheris`; any further files named are added to the seeds:

    python -m tests.support.fuzzing pte|ptd|vk00|xn01 CORPUS_FOLDER [SEED ...] -max_total_time=600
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
from rushlight.formats.xn01 import NODE_FIELDS, read_graph
from rushlight.ops import LOWERINGS
from rushlight.plan.profile import BASELINE
from tests.support import programs
from tests.support.pte_writer import Delegate, Method, pte
from tests.support.xnnpack_writer import ABSENT, XnnGraph, per_channel, per_group, per_tensor, per_token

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


def plan_xnnpack(blob: bytes):
    """Plan a program that calls an XNNPACK delegate as it asks to be called."""
    graph, method = read_graph("", memoryview(blob), {}), Method()

    def declare(positions, make):
        tensors = [graph.values[position].tensor for position in positions]
        shapes = [[min(size, 2**31 - 1) for size in tensor.shape] for tensor in tensors]
        dtypes = [x.dtype.value if x.dtype.value in _DTYPES else "float32" for x in tensors]
        return [make(*declared, dynamic=len(blob) % 8 == 0) for declared in zip(shapes, dtypes, strict=True)]

    inputs, outputs = declare(graph.inputs, method.input), declare(graph.outputs, method.tensor)
    method.delegates.append(("XnnpackBackend", blob))
    method.instruct(2, 0, [*inputs, *outputs])
    return plan(pte(forward=method.returns(*outputs)))


def random_node(kind: str, generator: random.Random, *, vast: bool = False) -> bytes:
    """An XNNPACK delegate with one node, whose tensors and options mostly suit one another."""
    graph, choose = XnnGraph(), generator.choice
    size, results = choose([2, 4]), []

    def rarely(odd, plain):
        return choose(odd) if generator.random() < 0.05 else plain

    def shape():
        return [rarely([0, 1, 3], size) for _ in range(rarely(range(7), 4))]

    def operand():
        sizes, steps = shape(), choose([None, None, per_tensor(0.5, choose([0, 3]))])
        if vast and sizes and generator.random() < 0.6:
            return graph.input([VAST, *[1] * (len(sizes) - 1)])
        if generator.random() < 0.6:
            return graph.input(sizes, "int8" if steps else choose(["float32", "float16"]), steps)
        steps = choose([steps, per_channel([0.5] * size, rarely(range(5), 0))])
        return graph.constant(np.ones(sizes, "int8" if steps else "float32"), steps)

    def result():
        steps = rarely([per_token(axes) for axes in (-1, 1, 3, 9)], choose([None, per_tensor(0.1)]))
        results.append(graph.tensor(shape(), "int8" if steps else "float32", steps))
        return results[-1]

    def field(name):
        usual = {"padding": 0, "extra": 0, "flags": 0, "before": 1, "after": 0, "starts": 0, "shape": size}
        if name in ("input", "output"):
            return rarely([ABSENT, 0], operand() if name == "input" else result())
        if name in ("filler", "slope", "alpha"):
            return rarely([math.inf, math.nan], 0.5)
        if name == "order":
            return rarely([[0], [1, 1, 2, 3]], generator.sample(range(4), 4))
        if name in ("before", "after", "starts", "shape"):
            return [rarely(_EDGES, usual[name]) for _ in shape()]
        return rarely([*_EDGES, VAST], usual.get(name, 1))

    fields = [field(name) for name in NODE_FIELDS[kind].split()]
    graph.node(kind, *fields, bounds=choose([None, (0, 6), (math.nan, -math.inf)]))
    return graph.returns(*results).blob()


def xnnpack_network() -> XnnGraph:
    """A static int8 convolution, a pool, and a product of dynamic int8 with 4-bit weights."""
    graph, steps = XnnGraph(), per_tensor(0.1, -3)
    x, image = graph.input((2, 2, 4, 4)), graph.tensor((2, 4, 4, 2))
    graph.node("StaticTranspose", 4, [0, 2, 3, 1], x, image, 0)
    graph.node("Convert", image, codes := graph.tensor((2, 4, 4, 2), "int8", steps), 0)
    filters = graph.constant(np.ones((8, 1, 1, 2), np.int8), per_channel([0.5] * 8))
    bias = graph.constant(np.ones(8, np.int32), per_channel([0.05] * 8))
    mixed, pooled = graph.tensor((2, 4, 4, 8), "int8", steps), graph.tensor((2, 2, 2, 8), "int8", steps)
    graph.node("Conv2d", *[0] * 4, *[1] * 6, 2, 8, 1, 0, 0, codes, filters, bias, mixed, 0, bounds=(0, 6))
    graph.node("MaxPooling2d", *[0] * 4, *[2] * 4, 1, 1, mixed, pooled, 0)
    graph.node("StaticReshape", 2, [0, 32], pooled, rows := graph.tensor((2, 32), "int8", steps), 0)
    graph.node("Convert", rows, rounded := graph.tensor((2, 32), "int8", per_token()), 0)
    weight = graph.constant(np.ones((4, 16), np.uint8), per_group([0.25] * 4, 32), int4_shape=(4, 32))
    graph.node("FullyConnected", rounded, weight, ABSENT, y := graph.tensor((2, 4)), 0)
    return graph.returns(y)


_NEEDS_WEIGHTS = programs.layer(external=True)
TARGETS = {"pte": plan, "ptd": plan_with_weights, "vk00": plan_delegate, "xn01": plan_xnnpack}


def seeds(target: str) -> list[bytes]:
    """Valid inputs for a target."""
    if target == "ptd":
        return [programs.layer_weights()]
    if target == "pte":
        return [programs.layer(), programs.counter()]
    if target == "xn01":
        return [xnnpack_network().blob()]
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
    if target == "xn01":
        others += [random_node(kind, random.Random(f"{kind}{i}")) for kind in NODE_FIELDS for i in range(4)]
    for number, seed in enumerate([*seeds(target), *others]):
        Path(corpus, f"seed{number}").write_bytes(seed)
    flags = ["-timeout=30", "-rss_limit_mb=1024", *(name for name in arguments if name.startswith("-"))]
    atheris.Setup([sys.argv[0], corpus, *flags], attempt, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])
