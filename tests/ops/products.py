"""Matrix products."""

from math import inf, nan

import torch
from torch import nn
from torch.nn import functional

from rushlight.testing import Call, Case, Dim, integers, randn, suite, values


@suite()
def products():
    rows, depth = Dim("rows", max=9), Dim("depth", max=7)
    yield Case(
        "matrices",
        lambda x, y, bias, stack: {
            "mm": x @ y,
            "addmm": torch.addmm(bias, x, y, beta=0.5, alpha=-2),
            "bmm": torch.bmm(stack, stack.transpose(1, 2)),
        },
        [randn(rows, depth), randn(depth, 5), randn(5), randn(2, 3, depth)],
        calls=[Call(), Call(rows=2, depth=0), Call(rows=0), Call(rows=3, depth=5)],
    )
    yield Case(
        "vectors_and_batches",
        lambda x, y, vector: {
            "broadcast": x[:, None] @ y,
            "dot": vector @ vector,
            "column": functional.linear(x, vector),
            "row": vector @ y,
            "addbmm": torch.addbmm(vector, x, y[:2], alpha=2),
        },
        [randn(2, 3, 4), randn(3, 4, 4), randn(4)],
        via="compile",
    )
    yield Case(
        "other_types",
        lambda i, codes, half, ignored: {
            "int64": torch.addmm(i, i, i, alpha=2),  # Beyond the integers that f32 holds.
            "int8": torch._int_mm(codes, codes.T),
            "half": torch.baddbmm(ignored, half, half, beta=0, alpha=2.0**-10),
        },
        [
            integers(3, 3, low=5000, high=9000),
            integers(3, 8, low=-128, high=128, dtype="int8"),
            randn(1, 2, 2, mean=300, dtype="float16"),
            values([nan], "float16"),
        ],
        via="compile",
    )
    yield Case(
        "gelu_epilogue",
        lambda x, weight: functional.gelu(x @ weight, approximate="tanh"),
        [values([[-14.0, 21.0, 1000.0]]), values(torch.eye(3).tolist())],
        calls=[Call(dispatches=1)],
    )
    yield Case(
        "force_fp16", nn.Linear(12, 7), [randn(2, rows, 12)], export_options={"force_fp16": True}, atol=4e-3
    )


@suite()
def pairs():
    def compared(a, b, weight):
        signs = a[:, 0].sign()
        losses = [
            functional.cosine_embedding_loss(a, b, signs, margin=0.1),
            functional.hinge_embedding_loss(b[:, 0], signs),
            functional.margin_ranking_loss(a[:, 1], b[:, 1], signs),
            functional.triplet_margin_loss(a, b, weight[0]),
        ]
        return (
            torch.stack(losses),
            torch._trilinear(a, b, a[0], [1], [0], [0, 1], [2]),
            functional.bilinear(a[:, :3], b, weight, b[0, :2]),
            a.hypot(b),
            a.logcumsumexp(1),
        )

    yield Case("compared", compared, [randn(3, 4), randn(3, 4), randn(2, 3, 4)], via="compile")
    edges = values([-inf, -inf, 1e30, 0.0, -1e-30, inf, inf, nan])
    yield Case(
        "at_the_edges",
        lambda x, w: (
            x.hypot(x[:, None]),
            x.logcumsumexp(0),
            w.flatten().logcumsumexp(0),
            functional.bilinear(w, w, w[:3]),
        ),
        [edges, randn(80, 2, 2, std=30)],
        via="compile",
        heavy=True,
        rtol=1e-3,
    )


@suite(golden_dtype="float32")
def experts():
    rows = Dim("rows", min=2, max=40)

    def one_by_one(x, weights, ends):
        parts = [part @ weight.T for part, weight in zip(x.tensor_split(ends.long()), weights, strict=False)]
        return functional.pad(torch.cat(parts), (0, 0, 0, len(x) - int(ends[-1])))

    def ends(*numbers):
        return values(numbers, "int32")

    yield Case(
        "grouped",
        lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends),
        [randn(rows, 16, dtype="bfloat16"), randn(3, 8, 16, dtype="bfloat16"), ends(7, 7, 40)],
        calls=[
            Call(),
            Call(None, None, ends(0, 1, 2), rows=3),
            Call(None, None, ends(9, 7, 40), error="out of range"),
        ],
        golden_fn=one_by_one,
        via="compile",
    )
