"""Seeded random PyTorch programs, of two kinds, so that rounding cannot fake a failure.

A smooth program's steps are continuous in their floats. An exact program's inputs are multiples of a quarter
and its steps do not round, so it may also compare and cast.
"""

import copy
import math

import torch
import torch.nn.functional as F

SIZES = (13, 5, 9)  # Of the dynamic axis. No static size is among them.

VIEWS = [
    "{x}.transpose({axis}, {other})",
    "{x}.transpose({axis}, {other}).flatten(-2)",
    "{x}.flatten().view(-1, 2)",
    "{x}.unflatten({axis}, (2, -1))",
    "{x}.unsqueeze({axis})",
    "{x}.squeeze()",
    "{x}.squeeze({axis})",
    "{x}.expand_as({y})",
    "{x}.flip({axis})",
    "{x}[1:]",
    "{x}[:2]",
    "{x}[-3:]",
    "{x}[..., ::2]",
    "{x}[:, -1:] + {y}",
    "{x}.select({axis}, -1)",
    "{x}.chunk(2, {axis})[-1]",
    "{x}.diagonal(1, {axis}, {other})",
    "{x}.unfold({axis}, 2, 2)",
    "{x}.contiguous().as_strided((2, 3), (1, 2))",
    "{x}.repeat_interleave(2, {axis})",
    "torch.cat([{x}, {y}], {axis})",
    "torch.stack([{x}, {y}, {x}], {axis})",
    "F.pad({x}, (1, 2), value=1)",
    "F.pad({x}, (0, 0, 2, 1))",
    "{x}.roll(1, {axis})",
    "{x}.tril()",
    "{x}.index_select({axis}, picks)",
]
IN_PLACE = [
    "{x}.add_({y} * 1)",
    "{x}.relu_()",
    "{x}.select({axis}, 0).mul_(2)",
    "{x}.transpose({axis}, {other})[1:].fill_(1)",
    "{x}[..., ::2].copy_({y}[..., :1] * 1)",
    "{x}.masked_fill_(picks[:, None] > 0, 2)",
    "{x} + self.memory",
    "self.memory[1].copy_({x}.flatten()[:8] * 1) + {y}",
    "self.window.sub_({x}.flatten()[-1] * 1) * 1",
]
ARITHMETIC = [
    "{x} + {y}",
    "{x} * {y}",
    "{x} * {y}.shape[0]",
    "{x} - 1 if {y}.shape[0] == 1 else {x} + 1",
    "torch.maximum({x}, {y})",
    "{x}.relu() * 0.5 + 1",
    "{x}.sum({axis})",
    "{x}.amax({axis}, keepdim=True)",
    "{x}.cumsum({axis})",
    "{x}.sort({axis}).values",
    "{x} @ {y}.transpose(-1, -2)",
    "{x}.index_add({axis}, picks, {x}.index_select({axis}, picks.flip(0)))",
    "{x}.select_scatter({y}.select({axis}, 0), {axis}, -1)",
    "torch.where(picks[:, None] > 0, {x}, {y})",
]
SMOOTH = [
    "{x} - {y}.mean({axis}, keepdim=True)",
    "{x} / ({y}.abs() + 1)",
    "{x}.tanh()",
    "F.silu({x}) * {y}",
    "{x}.var({axis}, correction=0)",
    "{x}.softmax({axis})",
    "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
    "{x} * ({x}.square().mean(-1, keepdim=True) + 0.1).rsqrt()",
    "{x} * {y}[0] + torch.cat([-{x}[..., 4:], {x}[..., :4]], -1) * {y}[-1]",
    "F.linear({x}, self.weight[:{width}, : {x}.shape[-1]])",
    "F.linear({x}, self.square) + {y}",
    "({x} @ {y}.mT).softmax(-1) @ {y}",
    "({x} @ {y}.mT / 3).masked_fill(picks.cumsum(0) > 1, {fill}).softmax(-1) @ {x}",
    "({x} @ {y}.mT + torch.full((4, 4), {fill}).triu(1)).softmax(-1) @ {y}",
    "self.memory.mul_(0.5).add_({x}.mean()) * 1",
]
EXACT = [
    "({x} * 1025).half().float() / 1024",
    "({x} * 129).bfloat16().float() / 128",
    "{x}.half().to({y}.dtype)",
    "{x}.float()",
    "{x}.long()",
    "{x}.int() * 3",
    "({x}.long() * 50).to(torch.int8)",
    "{x}.long().to(torch.uint8) // 4",
    "{x}.bool()",
    "{x}.type_as({y}) - 1",
    "{x} > {y}",
    "{x} * ({y} > 0)",
    "{x}.floor() % 3",
    "{x}.div(2, rounding_mode='trunc')",
    "{x}.clamp(-1, {y}.long().max())",
    "{x}.argmax({axis})",
    "{x}.any({axis})",
    "F.one_hot({x}.long() % 3, 3)",
]


class Program(torch.nn.Module):
    """Each step is an expression over earlier values. Printing the program shows them."""

    def __init__(self, is_exact):
        super().__init__()
        self.is_exact, self.steps, self.outputs = is_exact, [], None
        self.weight = torch.nn.Parameter(torch.randn(16, 32) / 4)
        self.square = torch.nn.Parameter(torch.randn(8, 8) / 3)
        self.register_buffer("memory", torch.ones(4, 8))
        self.window = self.memory[2:]

    def forward(self, a, b, c, picks):
        v = [a, b, c]
        for step in self.steps:
            v.append(eval(step, {"torch": torch, "F": F, "self": self, "v": v, "picks": picks}))
        return v if self.outputs is None else [v[i] for i in self.outputs]

    def extra_repr(self):
        steps = [f"v[{i}] = {step}" for i, step in enumerate(self.steps, 3)]
        return "\n".join([*steps, f"return {self.outputs}"])

    def inputs(self, size, *, finite=True):
        floats = [torch.randn(size, 4, 8), torch.randn(size, 1, 8), torch.randn(4, 8)]
        if self.is_exact:
            floats = [(x * 8).round() / 4 for x in floats]
        for x, number in zip(floats, () if finite else (math.nan, -math.inf, math.inf), strict=False):
            x.view(-1)[torch.randint(x.numel(), ())] = number
        return *floats, torch.randint(2, (4,))


def random_program(rng, length, *, is_exact):
    """A step is kept if it runs at every size of the dynamic axis, with a result of modest size."""
    program = Program(is_exact)
    families = [VIEWS, VIEWS, IN_PLACE, ARITHMETIC, ARITHMETIC, *[EXACT if is_exact else SMOOTH] * 3]
    examples = [program.inputs(size) for size in (*SIZES, 4, 6)]
    while len(program.steps) < length:
        count = 3 + len(program.steps)
        x, y = max(rng.randrange(count), rng.randrange(count)), rng.randrange(count)
        fields = {
            "axis": rng.randint(-3, 2),
            "other": rng.randint(-2, 1),
            "width": rng.choice([3, 4, 8, 16]),
            "fill": rng.choice(["-torch.inf", "-1e9", "-3.0"]),
        }
        program.steps.append(rng.choice(rng.choice(families)).format(x=f"v[{x}]", y=f"v[{y}]", **fields))
        if not all(_is_modest(program, example) for example in examples):
            program.steps.pop()
    unread = [i for i in range(3, 3 + length) if not any(f"v[{i}]" in step for step in program.steps)]
    program.outputs = [*unread, rng.randrange(3 + length)]
    program.memory.fill_(1)
    return program.eval()


def _is_modest(program, example):
    program.memory.fill_(1)
    try:
        result = program(*copy.deepcopy(example))[-1]
    except (RuntimeError, IndexError, TypeError):
        return False
    return 0 < result.numel() < 5000 and result.dim() <= 6 and result.float().abs().max() < 200
