"""Seeded fuzzing: any bytes give a valid plan or a rushlight.Error."""

import contextlib
import random

import pytest

import rushlight
from rushlight.ops import LOWERINGS
from tests.support import fuzzing
from tests.support.llama_export import export_llama


def plans_of(target, inputs):
    for data in inputs:
        with contextlib.suppress(rushlight.Error):
            yield fuzzing.TARGETS[target](data)


def mutations(seed, count):
    generator, places = random.Random(0), fuzzing.small_words(seed)
    return (fuzzing.mutate(seed, generator, places) for _ in range(count))


@pytest.mark.parametrize("count", [300, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_mutations_of_small_files(target, count):
    for seed in fuzzing.seeds(target):
        fuzzing.TARGETS[target](seed)
        assert 0 < sum(1 for _ in plans_of(target, mutations(seed, count))) < count


@pytest.mark.slow
def test_mutations_of_an_exported_llama():
    seed = export_llama(quantize="4w").path.read_bytes()
    assert 0 < sum(1 for _ in plans_of("pte", mutations(seed, 150))) < 150


@pytest.mark.parametrize("count", [3, pytest.param(15, marks=pytest.mark.slow)])
def test_every_op_with_random_arguments(count):
    """Any argument may also be a string, which must never reach a shader."""
    generators = {op: random.Random(f"{op} {count}") for op in LOWERINGS}
    calls = (fuzzing.random_call(op, generators[op], text="injected") for op in [*LOWERINGS] * count)
    planned = 0
    for plan in plans_of("vk00", calls):
        assert not any("injected" in shader.source for shader in plan.shaders)
        planned += 1
    assert planned > len(LOWERINGS) * count // 5
