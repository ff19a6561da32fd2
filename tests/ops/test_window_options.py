"""Seeded sweeps over the options of the ops on windows, which are too many to export a case for each.

The lowerings run in the NumPy interpreter, with fixed and with dynamic sizes, against the ATen op itself.
"""

import functools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.reference import interpret
from rushlight.ops.registry import lower

TRIALS = 30


@dataclass
class Image:
    """An argument whose batch and spatial axes may be dynamic."""

    tensor: torch.Tensor


def some(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def image(rng, rank, channels=2, most=9):
    return Image(torch.randn(rng.randint(1, 2), channels, *some(rng, rank, 1, most)))


def convolution(rng):
    rank, groups, transposed = rng.randint(1, 3), rng.randint(1, 3), rng.random() < 0.5
    inputs, outputs = rng.randint(1, 2), rng.choice([1, 2, 5])
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = torch.randn(*channels, *some(rng, rank, 1, 4))
    stride, padding, dilation = some(rng, rank, 1, 3), some(rng, rank, 0, 4), some(rng, rank, 1, 3)
    extra = [rng.randrange(max(s, d)) * transposed for s, d in zip(stride, dilation, strict=True)]
    bias = rng.choice([None, torch.randn(groups * outputs)])
    x = image(rng, rank, groups * inputs, most=6)
    return "convolution", x, weight, bias, stride, padding, dilation, transposed, extra, groups


def sliding(rng, rank):
    kernel = some(rng, rank, 1, 4)
    return kernel, rng.choice([[], some(rng, rank, 1, 4)]), [rng.randint(0, k // 2) for k in kernel]


def max_pool(rng):
    rank = rng.randint(2, 3)
    x = image(rng, rank)
    x.tensor = x.tensor.round()  # Ties go to the first.
    x.tensor[:, 0] = -torch.inf
    return f"max_pool{rank}d_with_indices", x, *sliding(rng, rank), some(rng, rank, 1, 2), rng.random() < 0.5


def avg_pool(rng):
    rank, flags = rng.randint(2, 3), [rng.random() < 0.5 for _ in range(2)]
    return f"avg_pool{rank}d", image(rng, rank), *sliding(rng, rank), *flags, rng.choice([None, None, 3])


def adaptive_pool(rng):
    rank = rng.randint(2, 3)
    name = rng.choice([f"_adaptive_avg_pool{rank}d", f"adaptive_max_pool{rank}d"])
    return name, image(rng, rank), some(rng, rank, 1, 5)


def target(rng, rank, factors):
    if rng.random() < 0.5:
        return some(rng, rank, 1, 30 // rank), None
    return None, [rng.choice(factors) for _ in range(rank)]


def nearest(rng):
    rank = rng.randint(1, 3)
    name = rng.choice([f"upsample_nearest{rank}d.vec", f"_upsample_nearest_exact{rank}d.vec"])
    # Not 1.1 or 2.25: where those just keep or double a size, PyTorch's own kernels disagree.
    return name, image(rng, rank, most=30 // rank), *target(rng, rank, [0.5, 0.75, 1.0, 2.0, 3.0, 3.5])


def interpolation(rng):
    name, rank = rng.choice([("linear1d", 1), ("bilinear2d", 2), ("trilinear3d", 3), ("bicubic2d", 2)])
    sizes, factors = target(rng, rank, [0.5, 1.0, 1.1, 1.5, 2.25])
    return f"upsample_{name}.vec", image(rng, rank), sizes, rng.random() < 0.5, factors


def antialiasing(rng):
    # PyTorch's result is wrong when it is one pixel wide.
    x = Image(torch.randn(1, 2, rng.randint(1, 20), rng.randint(7, 20)))
    factors = [rng.choice([0.3, 0.5, 1.5]) for _ in range(2)]
    sizes = [int(size * factor) for size, factor in zip(x.tensor.shape[2:], factors, strict=True)]
    name = rng.choice(["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"])
    return name, x, sizes, rng.random() < 0.3, *rng.choice([factors, [None, None]])


def grid_sampler(rng):
    rank = rng.randint(2, 3)
    x = image(rng, rank, most=5)
    grid = torch.randn(len(x.tensor), *some(rng, rank, 1, 4), rank) * 1.5
    mode = rng.randint(0, 2 if rank == 2 else 1)
    return f"grid_sampler_{rank}d", x, grid, mode, rng.randint(0, 2), rng.random() < 0.5


def columns(rng):
    x, options = image(rng, 2), [some(rng, 2, low, 3) for low in (1, 1, 0, 1)]
    if rng.random() < 0.3:
        return "im2col", x, *options
    return "col2im", torch.randn_like(torch.ops.aten.im2col(x.tensor, *options)), x.tensor.shape[2:], *options


def distances(rng):
    p, width = rng.choice([0.0, 0.5, 1.0, 2.0, 3.0, torch.inf]), rng.randint(0, 4)
    if rng.random() < 0.5:
        return "_pdist_forward", Image(torch.randn(rng.randint(0, 40), width)), p
    return "_cdist_forward", torch.randn(2, 1, 3, width), torch.randn(4, 5, width), p, 2


def eager(name, arguments):
    op = functools.reduce(getattr, name.split("."), torch.ops.aten)
    results = op(*(a.tensor if isinstance(a, Image) else a for a in arguments))
    return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


def lowered(name, arguments, dtypes, dynamic):
    def build(trace):
        def value(argument):
            if isinstance(argument, torch.Tensor):
                return ir.constant(argument.numpy())
            if not isinstance(argument, Image):
                return argument
            shape = [
                expr.symbol(f"axis{axis}", 0, 40) if dynamic and axis != 1 else size
                for axis, size in enumerate(argument.tensor.shape)
            ]
            return trace.input(shape, DType.F32)

        return trace.finish(lower(f"aten.{name}", [value(a) for a in arguments], dtypes))

    return interpret(ir.trace(build), [a.tensor.numpy() for a in arguments if isinstance(a, Image)])


@pytest.mark.parametrize(
    "draw",
    [
        convolution,
        max_pool,
        avg_pool,
        adaptive_pool,
        nearest,
        interpolation,
        antialiasing,
        grid_sampler,
        columns,
        distances,
    ],
)
def test_lowering_matches_aten(draw):
    rng = random.Random(0)
    torch.manual_seed(0)
    done = 0
    while done < TRIALS:
        try:
            name, *arguments = draw(rng)
            expected = eager(name, arguments)
        except RuntimeError:  # The options do not fit the input.
            continue
        if name == "convolution" and not expected[0].size:  # Only some of PyTorch's kernels refuse this.
            continue
        dtypes = [DType(array.dtype.name) for array in expected]
        shown = [getattr(getattr(a, "tensor", a), "shape", a) for a in arguments]
        for got, wanted in zip(lowered(name, arguments, dtypes, done % 2), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, err_msg=f"{name}{shown}", strict=True)
        done += 1
