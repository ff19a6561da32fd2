"""Seeded random graphs against eager PyTorch. They find the pairs of ops whose fusion nobody thought of."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

import rushlight
from rushlight.testing import Call, Case, Dim, integers, randn, suite
from rushlight.testing.driver import play
from rushlight.testing.golden import trace_case

# Each takes two tensors, two axes of the first, and a small number.
STEPS = [
    lambda x, y, a, b, n: x + y,
    lambda x, y, a, b, n: x * y - n,
    lambda x, y, a, b, n: x / (y * y + 1),
    lambda x, y, a, b, n: torch.maximum(x, y),
    lambda x, y, a, b, n: torch.where(x > 0.3, x, y),
    lambda x, y, a, b, n: x.tanh(),
    lambda x, y, a, b, n: functional.gelu(x),
    lambda x, y, a, b, n: x.clamp(-n, n).abs(),
    lambda x, y, a, b, n: (x > 0.3).to(torch.int32) * n,
    lambda x, y, a, b, n: x.transpose(a, b),
    lambda x, y, a, b, n: x.flip(a),
    lambda x, y, a, b, n: x.unsqueeze(a),
    lambda x, y, a, b, n: x.flatten(min(a, b), max(a, b)),
    lambda x, y, a, b, n: x.select(a, -1),
    lambda x, y, a, b, n: x[..., 1:],
    lambda x, y, a, b, n: x.repeat_interleave(2, a),
    lambda x, y, a, b, n: functional.pad(x, (n, 1), value=0.5),
    lambda x, y, a, b, n: torch.cat([x, y], a),
    lambda x, y, a, b, n: x.index_select(a, torch.tensor([0, 0])),
    lambda x, y, a, b, n: x.sum(a, keepdim=n > 1),
    lambda x, y, a, b, n: x.amax(a, keepdim=n > 1),
    lambda x, y, a, b, n: x - x.mean(a, keepdim=True),
    lambda x, y, a, b, n: x.cumsum(a),
    lambda x, y, a, b, n: x.softmax(a),
    lambda x, y, a, b, n: x.sort(a).values,
    lambda x, y, a, b, n: x @ y.transpose(-1, -2) / 4,
]
LENGTH = Dim("length", min=3, max=13)


def examples(length):
    return [torch.randn(2, length, 5), torch.randn(length, 5), torch.randint(4, (2, 1, 5))]


def random_graph(seed, size=14):
    """A step is kept only if it suits two lengths, and so suits them all."""
    choose = random.Random(seed)
    pools, steps = [examples(7), examples(11)], []
    while len(steps) < size:
        count = len(pools[0])
        first, second = choose.randrange(max(count - 4, 0), count), choose.randrange(count)
        axes = [choose.randrange(max(pools[0][first].ndim, 1)) for _ in range(2)]
        step = partial(choose.choice(STEPS), a=axes[0], b=axes[1], n=choose.randint(1, 2))
        try:
            results = [step(pool[first], pool[second]) for pool in pools]
        except (RuntimeError, IndexError):
            continue
        if all(0 < result.numel() < 2000 and 0 < result.ndim <= 5 for result in results):
            steps.append((step, first, second))
            pools = [[*pool, result] for pool, result in zip(pools, results, strict=True)]

    def graph(*inputs):
        pool = list(inputs)
        for step, first, second in steps:
            pool.append(step(pool[first], pool[second]))
        read = {position for _, *operands in steps for position in operands}
        return [x for position, x in enumerate(pool) if position >= len(inputs) and position not in read]

    return graph


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.heavy) for n in range(8, 200))]
)
def test_a_random_graph_matches_eager(seed, device):
    length = LENGTH if seed % 2 else LENGTH.max
    inputs = [randn(2, length, 5), randn(length, 5), integers(2, 1, 5, high=4)]
    calls = [Call(), Call(length=4)] if seed % 2 else []
    case = Case("graph", random_graph(seed), inputs, calls=calls, golden_dtype="float32")
    [case] = suite()(lambda: [case]).cases()
    traced = trace_case(case)
    outcome = play(
        traced.script, partial(rushlight.compile, traced.program), device, gpu_kernels=seed % 4 > 1
    )
    assert outcome.problems == []
