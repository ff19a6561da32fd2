"""Seeded random programs against eager PyTorch. They meet fusions and passes in orders that no one planned.

Every step is continuous in its floats, so rounding cannot flip a comparison and fake a failure.
"""

import random

import pytest
import torch
import torch.nn.functional as F

import rushlight
from tests.support.graphs import open_device

SIZES = (13, 5, 9)  # Of the dynamic axis, in each call. No static size is among them.
STEPS = [
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {y}.mean({axis}, keepdim=True)",
    "{x} / ({y}.abs() + 1)",
    "torch.maximum({x}, {y})",
    "{x}.tanh()",
    "F.silu({x}) * {y}",
    "{x}.relu() * 0.5 + 1",
    "{x}.transpose({axis}, {other})",
    "{x}.transpose({axis}, {other}).flatten(-2)",
    "{x}.flatten().view(-1, 2)",
    "{x}.unflatten({axis}, (2, -1))",
    "{x}.unsqueeze({axis})",
    "{x}.flip({axis})",
    "{x}[1:]",
    "{x}[..., ::2]",
    "{x}[:, -1:] + {y}",
    "{x}.select({axis}, -1)",
    "{x}.repeat_interleave(2, {axis})",
    "torch.cat([{x}, {y}], {axis})",
    "torch.stack([{x}, {y}, {x}], {axis})",
    "F.pad({x}, (1, 2), value=0.5)",
    "F.pad({x}, (0, 0, 2, 1))",
    "{x}.roll(1, {axis})",
    "{x}.tril()",
    "{x}.sum({axis})",
    "{x}.amax({axis}, keepdim=True)",
    "{x}.cumsum({axis})",
    "{x}.sort({axis}).values",
    "{x}.softmax({axis})",
    "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
    "{x} * ({x}.square().mean(-1, keepdim=True) + 0.1).rsqrt()",
    "F.linear({x}, self.weight[:{width}, : {x}.shape[-1]])",
    "F.linear({x}, self.square) + {y}",
    "{x} @ {y}.transpose(-1, -2)",
    "({x} @ {y}.transpose(-1, -2)).softmax(-1) @ {y}",
    "{x}.index_select({axis}, picks)",
    "{x}.index_add({axis}, picks, {x}.index_select({axis}, picks.flip(0)))",
    "{x}.select_scatter({y}.select({axis}, 0), {axis}, -1)",
    "torch.where(picks[:, None] > 0, {x}, {y})",
    "{x} + self.memory",
    "self.memory.mul_(0.5).add_({x}.mean()) * 1",
    "self.memory[1].copy_({x}.flatten()[:8]) + {y}",
]


class Program(torch.nn.Module):
    """Each step is an expression over earlier values. Printing the program shows them."""

    def __init__(self):
        super().__init__()
        self.steps, self.outputs = [], None
        self.weight = torch.nn.Parameter(torch.randn(16, 32) / 4)
        self.square = torch.nn.Parameter(torch.randn(8, 8) / 3)
        self.register_buffer("memory", torch.ones(4, 8))

    def forward(self, a, b, c, picks):
        v = [a, b, c]
        for step in self.steps:
            v.append(eval(step, {"torch": torch, "F": F, "self": self, "v": v, "picks": picks}))
        return v if self.outputs is None else [v[i] for i in self.outputs]

    def extra_repr(self):
        return "\n".join(
            [*(f"v[{i}] = {step}" for i, step in enumerate(self.steps, 3)), f"return {self.outputs}"]
        )


def inputs_of(size):
    return torch.randn(size, 4, 8), torch.randn(size, 1, 8), torch.randn(4, 8), torch.randint(2, (4,))


def random_program(rng, length):
    """A step is kept if it runs at every size of the dynamic axis, with a result of modest size."""
    program = Program()
    examples = [inputs_of(size) for size in (*SIZES, 4, 6)]
    while len(program.steps) < length:
        count = 3 + len(program.steps)
        x, y = max(rng.randrange(count), rng.randrange(count)), rng.randrange(count)
        axis, other, width = rng.randint(-3, 2), rng.randint(-2, 1), rng.choice([3, 4, 8, 16])
        program.steps.append(
            rng.choice(STEPS).format(x=f"v[{x}]", y=f"v[{y}]", axis=axis, other=other, width=width)
        )
        try:
            results = [program(*example)[-1] for example in examples]
        except (RuntimeError, IndexError):
            results = []
        if not results or not all(
            0 < r.numel() < 5000 and r.dim() <= 6 and r.abs().max() < 100 for r in results
        ):
            program.steps.pop()
    unread = [i for i in range(3, 3 + length) if not any(f"v[{i}]" in step for step in program.steps)]
    program.outputs = [*unread, rng.randrange(3 + length)]
    program.memory.fill_(1)
    return program.eval()


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 120))]
)
@torch.no_grad()
def test_a_random_program_matches_eager(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    program = random_program(rng, rng.randint(6, 16))
    device = open_device(rng.choice(["cpu", "gpu"]), rng.choice(["native", "baseline"]))
    is_dynamic = seed % 2 == 1
    examples = inputs_of(SIZES[0])
    exported = export(program, examples, is_dynamic)
    with rushlight.compile(exported, device=device) as compiled:
        for size in SIZES if is_dynamic else SIZES[:1] * 2:
            inputs = inputs_of(size)
            compiled._executable.poison_scratch()
            for got, expected in zip(compiled(*inputs), program(*inputs), strict=True):
                torch.testing.assert_close(
                    got, expected, atol=2e-4, rtol=2e-4, msg=lambda text: f"{text}\n{program}"
                )


def export(program, examples, is_dynamic):
    """What PyTorch cannot prove about the dynamic size is checked on each call."""
    axis = {0: torch.export.Dim("n", min=4, max=SIZES[0])}
    shapes = (axis, axis, None, None) if is_dynamic else None
    return torch.export.export(
        program, examples, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
