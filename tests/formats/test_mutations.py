"""Seeded fuzzing: any bytes give a valid plan or a rushlight.Error."""

import contextlib
import random
import tracemalloc

import pytest

import rushlight
from rushlight.formats.xn01 import NODE_FIELDS
from rushlight.ops import LOWERINGS
from tests.support import fuzzing
from tests.support.llama_export import XNNPACK_8DA4W, export_llama
from tests.support.pte_writer import Delegate
from tests.support.xnnpack_writer import ABSENT, XnnGraph


def plans_of(target, inputs):
    for data in inputs:
        with contextlib.suppress(rushlight.Error):
            yield fuzzing.TARGETS[target](data)


def mutations(seed, count):
    generator, places = random.Random(0), fuzzing.small_words(seed)
    return (fuzzing.mutate(seed, generator, places) for _ in range(count))


@pytest.mark.parametrize(
    ("target", "count"),
    [
        *((target, 300) for target in fuzzing.TARGETS),
        *(pytest.param(target, 3000, marks=pytest.mark.slow) for target in ("pte", "ptd", "vk00")),
    ],
)
def test_mutations_of_small_files(target, count):
    for seed in fuzzing.seeds(target):
        fuzzing.TARGETS[target](seed)
        assert 0 < sum(1 for _ in plans_of(target, mutations(seed, count))) < count


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param({"quantize": "4w"}, id="vulkan", marks=pytest.mark.heavy),
        pytest.param(XNNPACK_8DA4W, id="xnnpack", marks=pytest.mark.heavy),
    ],
)
def test_mutations_of_an_exported_llama(recipe):
    seed = export_llama(**recipe).path.read_bytes()
    assert 0 < sum(1 for _ in plans_of("pte", mutations(seed, 150))) < 150


@pytest.mark.parametrize("count", [3, pytest.param(15, marks=pytest.mark.heavy)])
def test_every_op_with_random_arguments(count):
    """Any argument may also be a string, which must never reach a shader."""
    generators = {op: random.Random(f"{op} {count}") for op in LOWERINGS}
    calls = (fuzzing.random_call(op, generators[op], text="injected") for op in [*LOWERINGS] * count)
    planned = 0
    for plan in plans_of("vk00", calls):
        assert not any("injected" in shader.source for shader in plan.shaders)
        planned += 1
    assert planned > len(LOWERINGS) * count // 5


@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.heavy)])
def test_every_xnnpack_node_with_random_arguments(count):
    generator = random.Random(count)
    nodes = (fuzzing.random_node(kind, generator) for kind in [*NODE_FIELDS] * count)
    assert sum(1 for _ in plans_of("xn01", nodes)) > len(NODE_FIELDS) * count // 5


@pytest.mark.parametrize("kind", ["Add", "Multiply", "Maximum"])
def test_an_xnnpack_node_that_lacks_an_operand(kind):
    graph = XnnGraph()
    x, y = graph.input((2,)), graph.tensor((2,))
    graph.node(kind, x, ABSENT, y, 0)
    with pytest.raises(rushlight.Error, match=f"{kind} cannot take the arguments"):
        fuzzing.plan(graph.returns(y).program())


def peak_bytes(blobs, target="vk00"):
    """The most memory that planning takes. A delegate's length says whether its inputs are dynamic."""
    both = [blob + bytes(-len(blob) % 8 + static) for blob in blobs for static in (0, 4)]
    tracemalloc.start()
    try:
        for _ in plans_of(target, both):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("factor", [2.0, 1.1])
def test_scaling_a_vast_axis_takes_no_memory(factor):
    graph = Delegate()
    x = graph.input((1, 1, fuzzing.VAST))
    graph.returns(graph.call("aten.upsample_nearest1d.vec", x, None, [factor], shape=()))
    assert peak_bytes([graph.blob()]) < fuzzing.VAST // 2


def test_vast_scales_take_no_memory():
    graph, shape = Delegate(), (fuzzing.VAST, 1)
    scales = graph.call("aten.full.default", list(shape), 0.5, shape=shape)
    table, ids = graph.input(shape, "int8"), graph.input((2,), "int32")
    op = "quantized_decomposed.embedding_byte.default"
    graph.returns(graph.call(op, table, scales, scales, -128, 127, ids, shape=(2, 1)))
    assert peak_bytes([graph.blob()]) < fuzzing.VAST // 2


@pytest.mark.slow
def test_every_op_with_vast_arguments():
    calls = [
        fuzzing.random_call(op, random.Random(f"{op}{i}"), vast=True) for op in LOWERINGS for i in (0, 1)
    ]
    assert peak_bytes(calls) < fuzzing.VAST // 2


@pytest.mark.heavy
def test_every_xnnpack_node_with_vast_arguments():
    generator = random.Random(0)
    nodes = [fuzzing.random_node(kind, generator, vast=True) for kind in [*NODE_FIELDS] * 3]
    assert peak_bytes(nodes, "xn01") < fuzzing.VAST // 2


@pytest.mark.parametrize("sizes", [lambda x: "text", lambda x: [x], lambda x: [1.5]])
def test_sizes_that_are_no_integers(sizes):
    graph = Delegate()
    x = graph.input(())
    graph.returns(graph.call("aten.expand_copy.default", x, sizes(x), shape=()))
    with pytest.raises(rushlight.Error, match="cannot take the arguments"):
        fuzzing.plan_delegate(graph.blob())
