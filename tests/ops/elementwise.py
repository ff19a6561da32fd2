"""Functions, arithmetic, comparisons and casts, with the values at which drivers differ."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from rushlight.testing import Call, Case, Dim, booleans, integers, randn, suite, uniform, values

INF, NAN = math.inf, math.nan
MAGNITUDES = [
    0.0,
    1e-20,
    1e-6,
    0.01,
    0.28,
    0.3,
    0.49,
    0.5,
    0.8,
    0.999,
    1.0,
    1.001,
    1.5,
    2.5,
    3.0,
    8.0,
    14.0,
    50.0,
]
MAGNITUDES += [88.0, 91.0, 1000.0, 8191.3, 8388607.5, 3e9, 1e30, INF]
EDGES = values([*MAGNITUDES, *(-x for x in MAGNITUDES), NAN])
OPERANDS = values([0.0, -0.0, 0.1, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 3.0, -7.0, 21.0, 1e6, INF, -INF, NAN])


@torch.library.custom_op("et_vk::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """ExecuTorch emits this from version 1.6 on."""
    return F.silu(gate) * up


swiglu.register_fake(lambda gate, up: torch.empty_like(gate))


def each(names):
    return lambda *operands: {name: getattr(torch, name)(*operands) for name in names.split()}


# These are held to a relative error, so that small results count too.
@suite(atol=1e-30, rtol=2e-5)
def functions():
    yield Case("delegated", each("abs neg sqrt rsqrt exp sin cos tanh sigmoid round"), [EDGES])
    yield Case("roundings", each("floor ceil trunc sign isnan isinf reciprocal erf"), [EDGES])
    yield Case("logarithms", each("log log2 log10 log1p expm1"), [EDGES])
    yield Case("angles", each("tan asin acos atan sinh cosh asinh acosh atanh"), [EDGES])

    def special(x):
        found = each("erfc erfinv lgamma digamma")(x) | {"i0": x.clamp(-88, 88).i0()}
        return found | {"i0e": torch.special.i0e(x), "ndtri": torch.special.ndtri(x)}

    between = values([0.9999999, 1.9999, 2.0, 2.001, 2.999, 5.5, 8.9, -8.9, -0.75, -20.25])
    yield Case("special", special, [np.concatenate([EDGES[(EDGES > -1000) | (EDGES < -1e9)], between])])
    yield Case(
        "beyond_the_core_set",
        lambda x: [
            x.logit(),
            x.logit(0.25),
            x.exp2(),
            (x * 1.234).round(decimals=2),
            (x * 77).round(decimals=-1),
        ],
        [values([-1, 0, 0.1, 0.5, 0.9, 1, 2, NAN])],
        via="compile",
    )
    yield Case(
        "of_integers", each("abs neg sign floor sqrt exp sigmoid isnan"), [integers(7, low=-4, high=5)]
    )
    yield Case("rotary_angles", each("sin cos"), [uniform(4096, low=-1e5, high=1e5)], atol=3e-7, rtol=0)

    def foldable(x, keep):
        zeros = [x * 0.0, x * -0.0, x * keep, x * torch.where(keep, 1.0, 0.0), x * F.pad(x[:1], (0, 5))]
        return zeros, [1 / zero for zero in zeros], x - x, x / 0.0, 1 / (x + 0.0), x.argmax(), x[:5].argmin()

    inputs = [values([1.0, -2.0, -0.0, INF, -INF, NAN]), np.zeros(6, bool)]
    for via in ("vulkan", "compile"):
        yield Case(f"what_fast_math_would_fold_{via}", foldable, inputs, via=via)


@suite()
def activations():
    def every(x):
        return {
            "relu": F.relu(x),
            "relu6": F.relu6(x),
            "leaky_relu": F.leaky_relu(x, 0.2),
            "elu": F.elu(x, 0.7),
            "selu": F.selu(x),
            "gelu": F.gelu(x),
            "tanh_gelu": F.gelu(x, approximate="tanh"),
            "silu": F.silu(x),
            "hardswish": F.hardswish(x),
            "hardshrink": F.hardshrink(x, 1.5),
            "dropout": torch.ops.aten.native_dropout(x, 0.5, False)[0],
        }

    yield Case("extremes", every, [EDGES[~np.isinf(EDGES)]])
    yield Case("halves", every, [values([-300, -14, -1, 0, 0.5, 21, 300, 6e4], "float16")], via="compile")
    yield Case("gated", lambda x: [F.glu(x), F.glu(x, 1)], [randn(Dim("n", max=3), 4, 6)], via="compile")
    yield Case("swiglu", lambda gate, up: swiglu(gate, up), [randn(3, 8, std=40), randn(3, 8)], via="compile")
    yield Case(
        "overflowing_epilogue",
        lambda x, w: [F.gelu(x @ w, approximate="tanh"), (2 * x @ w).tanh()],
        [values([[-14.0], [21.0], [1000.0], [-1000.0]]), values([[1.0, 2.0]])],
    )


@suite(atol=1e-30, rtol=2e-5)
def arithmetic():
    grid = [OPERANDS[:, None], OPERANDS]
    yield Case(
        "special_values", each("add sub mul div minimum maximum pow atan2"), grid, golden_dtype="float32"
    )
    yield Case("comparisons", each("eq ne lt le gt ge logical_and logical_or logical_xor"), grid)

    def divisions(x, y):
        return {
            "fmod": torch.fmod(x, y),
            "remainder": x % y,
            "floor": torch.div(x, y, rounding_mode="floor"),
            "floor_divide": x // y,
            "trunc": torch.div(x, y, rounding_mode="trunc"),
            "by_three": torch.stack([x % 3, torch.fmod(x, 3), x // 3, x % -3]),
        }

    yield Case("float_division", divisions, grid, golden_dtype="float32")
    yield Case(
        "integer_division",
        divisions,
        [values([[-1], [-5], [-769], [5], [0], [2**31 - 1]], "int32"), values([3, -3, 1, 7], "int32")],
        calls=[Call(), Call(None, values([3, 0, 1, 7], "int32"), error="divided by zero")],
        via="portable",
    )
    yield Case(
        "exact_remainders",
        lambda x, y: torch.fmod(x, y),
        [
            values([[1e30], [-3.4e38], [123456.789], [16777215.0]]),
            values([1e-20, 0.1, 3.0, 6.2831855, 16777213.0]),
        ],
        golden_dtype="float32",
        rtol=0,
    )
    yield Case(
        "whole_results_are_exact",
        lambda n, d: [
            (n * d / d).long(),
            (n * 7 / 7).long(),
            (10 ** d[:8].fmod(8)).long(),
            (2 ** d[:30]).log2().long(),
        ],
        [np.arange(1, 61, dtype="float32")[:, None], np.arange(1, 128, dtype="float32")],
        via="compile",
    )
    yield Case(
        "powers",
        lambda x: {str(p): x**p for p in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 1.7)} | {"of_two": 2**x},
        [values([-2000.0, -4.0, -3.0, -2.0, 0.0, 0.3, 7.0, NAN])],
    )
    yield Case(
        "numbers",
        lambda x, y: {
            "alpha": torch.add(x, y, alpha=2.5) - torch.sub(x, y, alpha=-3),
            "reflected": 1 - x + 2 / y,
            "infinite": x * INF,
            "undefined": (x * INF).maximum(y) * 0,
            "compared": torch.stack([x == 2, x != 2, x < 0.5, x <= 2, x > -2, x >= 0]),
            "masked": x.masked_fill(y > 1, -INF),
        },
        [values([2.0, -2.0, 0.25]), values([[1.0], [4.0]])],
    )
    yield Case(
        "kept_whole",
        lambda x, y: [
            torch.rsub(x, 2, alpha=3),
            F.hardshrink(x, 0.25),
            x.masked_fill(y > 1, -INF),
            x.masked_fill(x > y, y[0, 0]),
        ],
        [values([2.0, -2.0, 0.25]), values([[1.0], [4.0]])],
        via="compile",
    )
    yield Case(
        "signs",
        lambda x, y: [x.copysign(y), x.copysign(-1), y.signbit(), x.fmax(y), y.fmin(x)],
        [OPERANDS[:, None], OPERANDS[:-1]],
        via="compile",
    )
    yield Case(
        "clamps",
        lambda x, low, i: [
            x.clamp(-1, 2.5),
            x.clamp(min=0),
            x.clamp(max=0),
            x.clamp(2, 1),
            x.clamp(low, low + 1),
            x.clamp(max=low),
            i.clamp(min=2),
            i.clamp(1.5, 6.5),
        ],
        [OPERANDS, values([[0.0], [NAN]]), integers(6)],
    )
    yield Case(
        "broadcasts",
        lambda a, b, c, d: [a + b, a * c, torch.where(d, b, c), c / 3 - c, (a * 2 + 1).relu() * b],
        [randn(2, 1, Dim("n", max=5), 1, 2, 4), randn(3, 1, 2, 1, 4), randn(), booleans(2, 2, 1)],
        atol=1e-5,
    )
    yield Case(
        "fused_chain",
        lambda x, y: ((x * y + 1).tanh() - x.abs().sqrt()).clamp(-1, 1),
        [randn(5, 7), randn(7)],
        calls=[Call(route="map", dispatches=1)],
        atol=1e-5,
    )
    yield Case(
        "twelve_operands",
        lambda *parts: sum(parts),
        [uniform(3)] * 12,
        limits={"max-storage-buffers-per-shader-stage": 8},
    )
    yield Case(
        "beyond_the_grid",
        lambda x: x + 1,
        [uniform(Dim("n", max=9001))],
        limits={"max-compute-workgroups-per-dimension": 16},
    )


@suite()
def integer_types():
    def operations(x, y):
        x = x.expand(5, 5)
        results = [x + y, x - y, x * y, -x, x.abs(), x & y, x | 5, x ^ y, ~x, x // y, x % y, x.clamp(max=y)]
        return torch.stack([*results, x ** (y & 3), x << (y & 7), x >> (y & 7), x >> 2]), x / y, x < y

    for dtype in ("uint8", "int8", "int16", "int32"):
        limits = np.iinfo(dtype)
        x = values([[limits.min], [limits.max], [limits.max // 3], [0], [limits.min // 5 + 9]], dtype)
        yield Case(
            f"wrapping_{dtype}",
            operations,
            [x, values([1, 2, 7, limits.max, limits.min + 3], dtype)],
            via="compile",
        )
    yield Case(
        "int64",
        lambda x, y: [
            *operations(x, y),
            torch.bitwise_left_shift(x, 3),
            torch.bitwise_right_shift(x, y & 63),
            x ** y.clamp(-2, 2),
        ],
        [values([[-900], [0], [1], [-1], [777]]), values([1, -2, 7, 1001, 40])],
        via="compile",
    )
    yield Case(
        "truths",
        lambda a, b: torch.stack(
            [a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a >= b, a == b, a.logical_not()]
        ),
        [values([False, False, True, True]), values([False, True, False, True])],
        via="portable",
    )
    fine, large = values([5, -1]), values([2**31 - 1, -(2**31)])
    for name, function in {
        "sum": lambda x: x - 1,
        "product": lambda x: x * x,
        "comparand": lambda x: x * x < 2**40,
        "shift": lambda x: x << 20,
        "total": lambda x: x.abs().cumsum(0),
        "cast": lambda x: (x * 4.0).long(),
    }.items():
        calls = [
            Call(large, error="32-bit range"),
            Call(),
            Call(values([2**32 + 5, -1]), error="32-bit range"),
        ]
        yield Case(f"int64_{name}_never_wraps", function, [fine], calls=calls, via="compile")
    yield Case(
        "discarded_infinity",
        lambda n: torch.where(n < 2, n, (n.log() * 3).long() + 2),
        [values([0, 1, 2, 90])],
        via="compile",
    )
    most = torch.iinfo(torch.int64).max
    yield Case(
        "int64_limits_as_bounds",
        lambda x: [x == 2**32, x < most, x >= -most, x != most, x.clamp(-most, most), x.clamp(0, most)],
        [values([0, -1, 2**31 - 1, -(2**31)])],
        via="compile",
    )


@suite()
def casts():
    kinds = [
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.float16,
        torch.bfloat16,
    ]
    yield Case(
        "from_floats",
        lambda x: [x.to(kind) for kind in kinds],
        [values([0.0, -0.0, 0.9, 1.5, 100.7, 127.0])],
        via="portable",
    )
    yield Case(
        "from_integers",
        lambda x: [x.to(kind) for kind in (*kinds, torch.float32)],
        [values([0, -1, 200, -129, 2049, 40000, 70000, -(2**31)])],
        via="portable",
    )
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519.0, 65520.0, 6e-8, 2e-8, -1e-5, 3.4e38]
    yield Case(
        "rounding",
        lambda x: [x.half().float(), x.bfloat16().float(), x.half(), x.bool()],
        [values([*ties, INF, -INF, NAN])],
        golden_dtype="float32",
        atol=0,
        rtol=0,
        via="compile",
    )
    yield Case(
        "steps_see_rounded_halves",
        lambda h: [
            (h * h).isinf(),
            (h * 10).floor(),
            (h * 10).int(),
            h * 10 == 1,
            h.slice_scatter(h[:2] * 999, 0, 1),
        ],
        [values([300, 0.1, 0.7], "float16")],
        via="compile",
    )
    yield Case(
        "promotion",
        lambda h, b, u, s, t, z: [
            h + b,
            h * z,
            u + s,
            u * 2.5,
            s + z,
            t + 1,
            t * h,
            h * 1e5 / 1e5 > 9,
            u == 300,
            h.float(),
        ],
        [
            values([0.5, -INF, NAN, 6e-8, 0.25], "float16"),
            randn(5, dtype="bfloat16"),
            values([0, 44, 255, 7, 9], "uint8"),
            integers(5, low=-128, high=128, dtype="int8"),
            booleans(5),
            randn(),
        ],
        golden_dtype="float32",
        via="compile",
    )
