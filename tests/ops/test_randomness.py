"""Random ops: the generator's known answers, their distributions, and seeds."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rushlight
from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir.scalar_ops import SCALAR_OPS
from rushlight.testing.golden import Function
from tests.support.programs import from_ir

COUNT = 100_000


def test_the_generator_is_threefry(device):
    """The expected words are Random123's published ones, for keys and counters of zeros, ones and pi."""
    words = [[0] * 4, [0xFFFFFFFF] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]]
    operands = list(np.array(words, np.uint32).view(np.int32).T.copy())
    program = from_ir(lambda *x: ir.apply("threefry", *x), device, *[((3,), DType.I32)] * 4)
    for found in (program(*operands), SCALAR_OPS["threefry"].numpy(*operands)):
        assert found.view(np.uint32).tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]


def test_a_fraction_is_scaled_exactly(device):
    words = np.random.default_rng(0).integers(2**32, size=(3, 99), dtype=np.uint32)
    words[:, 0], words[2, 1] = 2**32 - 1, 0
    program = from_ir(lambda *x: ir.apply("scale_fraction", *x), device, *[((99,), DType.I32)] * 3)
    expected = [(high << 32 | low) * (last + 1) >> 64 for high, low, last in words.T.tolist()]
    for run in (program, SCALAR_OPS["scale_fraction"].numpy):
        assert run(*words.view(np.int32)).view(np.uint32).tolist() == expected


def test_a_seed_repeats_the_numbers(device):
    module, x = Function(lambda x: x + torch.rand(8)), torch.zeros(8)
    exported = torch.export.export(module, (x,))

    def compiled(seed):
        torch.manual_seed(seed)
        return rushlight.compile(exported, device=device)

    program = compiled(1)
    first, second = program(x), program(x)
    assert not torch.equal(first, second)
    assert torch.equal(compiled(1)(x), first) and not torch.equal(compiled(2)(x), first)
    program.reset()
    assert torch.equal(program(x), first)

    def seeded(seed):
        program.manual_seed(seed)
        return program(x).tolist()

    assert seeded(7) == seeded(7) != seeded(7 + 2**32)
    with pytest.raises(rushlight.Error, match="a seed must be"):
        seeded(-1)


def assert_uniform(fractions):
    """Kolmogorov and Smirnov's test, which true uniform numbers fail once in 100,000 times."""
    steps = (torch.arange(len(fractions)) + 0.5) / len(fractions)
    assert (fractions.double().sort().values - steps).abs().max() * math.sqrt(len(fractions)) < 2.47


def assert_frequencies(draws, chances):
    """Each count is within five standard deviations."""
    chances = torch.tensor(chances, dtype=torch.float64)
    spread = (len(draws) * chances * (1 - chances)).sqrt()
    assert ((draws.long().bincount(minlength=len(chances)) - len(draws) * chances).abs() <= 5 * spread).all()


def draw(weights):
    rows = weights.expand(COUNT, 4)
    return {
        "uniform": torch.rand(COUNT),
        "twin": torch.rand(COUNT),
        "half": torch.rand(COUNT, dtype=torch.float16),
        "normal": torch.empty(COUNT).normal_(2, 3),
        "exponential": torch.empty(COUNT).exponential_(4),
        "log_normal": torch.empty(COUNT).log_normal_(0, 1),
        "wide": torch.randint(-(2**31), 2**30, [COUNT]),
        "die": torch.randint(6, [COUNT]),
        "order": torch.randperm(COUNT),
        "dropped": F.dropout(torch.ones(COUNT), 0.75),
        "channels": F.dropout1d(torch.ones(1, COUNT, 2), 0.5)[0],
        "one": rows.multinomial(1)[:, 0],
        "two": rows.multinomial(2),
        "again": weights.multinomial(COUNT, replacement=True),
    }


@pytest.mark.slow
@pytest.mark.parametrize("via", ["compile", "pte"])
def test_the_distributions(via, device):
    torch.manual_seed(0)
    module, weights = Function(draw), torch.tensor([1.0, 0.0, 3.0, 4.0])
    if via == "compile":
        program = rushlight.compile(module, (weights,), device=device)
    else:
        program = rushlight.load(rushlight.export_pte(module, (weights,)), device=device)
    run = program.load_method("forward").execute
    found, later = (dict(zip(draw(weights), run([weights]), strict=True)) for _ in range(2))

    u = found["uniform"]
    for fractions in (
        u,
        torch.special.ndtr((found["normal"] - 2) / 3),
        torch.special.ndtr(found["log_normal"].log()),
        (-4 * found["exponential"]).exp(),
        (found["wide"] + 2**31) / (3 * 2**30),
        found["order"][: COUNT // 10] / COUNT,
    ):
        assert_uniform(fractions)
    for other in (u.roll(1), u.roll(64), found["twin"], later["uniform"], later["twin"]):
        assert_frequencies((u * 8).floor() * 8 + (other * 8).floor(), [1 / 64] * 64)
    assert 0.99 < found["half"].max() < 1
    assert_frequencies(found["wide"] % 3, [1 / 3] * 3)
    assert_frequencies(found["die"], [1 / 6] * 6)
    assert torch.equal(found["order"].sort().values, torch.arange(COUNT))
    assert_frequencies(found["dropped"], [0.75, 0, 0, 0, 0.25])
    assert_frequencies(found["channels"].sum(1), [0.5, 0, 0, 0, 0.5])
    for picks in (found["one"], found["two"][:, 0], found["again"]):
        assert_frequencies(picks, [1 / 8, 0, 3 / 8, 4 / 8])
    assert_frequencies(found["two"][found["two"][:, 0] == 3, 1], [1 / 4, 0, 3 / 4, 0])
    with pytest.raises(rushlight.Error, match="assertions"):
        run([-weights])
