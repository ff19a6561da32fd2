"""Reductions, running totals and sorting."""

import math

import torch

from rushlight.testing import Call, Case, Dim, booleans, integers, randn, suite, uniform, values

INF, NAN = math.inf, math.nan
AWKWARD = values([[1, NAN, 5, NAN, 5], [2, 7, 7, -1, -1], [-INF] * 5, [0.0, -0.0, INF, 0.0, -INF]])


@suite()
def reductions():
    def over_axes(x):
        return {
            "sum": x.sum((0, 2)),
            "mean": x.mean((-1, 1), keepdim=True),
            "mean_of_all": x.mean(),
            "prod": x.prod(1),
            "amax": x.amax((0, 1)),
            "amin": x.amin(2, keepdim=True),
            "argmax": x.argmax(1),
            "argmin": x.argmin(),
            "range": x.amax() - x.amin(),
            "var": x.var((0, 2), correction=0),
        }

    yield Case(
        "axes",
        over_axes,
        [randn(Dim("batch", max=3), 5, Dim("width", max=37))],
        calls=[Call(route="reduce"), Call(batch=1, width=2)],
    )
    yield Case(
        "nans_and_ties",
        lambda x: [
            *x.max(1),
            *x.min(1, keepdim=True),
            x.argmax(0),
            x.max(),
            x[1].min(),
            x.sum(1),
            x[1].prod(),
        ],
        [AWKWARD],
        via="portable",
    )
    yield Case(
        "variance",
        lambda x: [x.var(1), *torch.var_mean(x, 0, correction=1.5, keepdim=True), x.std()],
        [randn(4, 9, mean=1000.0)],
        atol=1e-3,
        via="compile",
    )
    yield Case(
        "norms",
        lambda x: {
            str(p): torch.linalg.vector_norm(x.relu(), p, (0, 2)) for p in (0, 1, 2, 2.5, -1, INF, -INF)
        },
        [randn(2, 8, Dim("n", max=3), mean=1.0)],
        via="compile",
    )
    yield Case(
        "types",
        lambda b, i, h: [
            b.any(),
            b.any(1),
            torch.ops.aten.any.dims(b, []),
            b.all(0, keepdim=True),
            b.sum(1),
            b.amax(0),
            i.sum(0),
            i.sum(dtype=torch.int8),
            i.any((0, 1)),
            *i.min(1),
            i.mean(dtype=torch.float32),
            h.mean(),
            h.sum(0),
        ],
        [
            booleans(3, 2),
            integers(4, 5, low=-128, high=128, dtype="int8"),
            uniform(2, 300, high=600, dtype="float16"),
        ],
        golden_dtype="float32",
        via="compile",
    )
    yield Case(
        "long_rows",
        lambda x: [x.mean(1), x.argmax(1), x.fmod(1e-3).amax(1)],
        [uniform(2, Dim("n", max=70001), high=1e3)],
        golden_dtype="float32",
        via="compile",
    )


@suite()
def scans():
    yield Case(
        "axes",
        lambda x, b: [x.cumsum(0), x.cumsum(1), x.cumsum(-1), b.cumsum(1), b.cumsum(0, dtype=torch.float32)],
        [randn(3, Dim("n", max=9), 4), booleans(2, 5)],
        calls=[Call(route="scan"), Call(n=1)],
    )
    yield Case("others", lambda x: [x.cumprod(1), *x.cummax(1), *x.cummin(1)], [AWKWARD], via="compile")
    yield Case(
        "long",
        lambda i: [i.cumsum(1), (i * 0.25).cumsum(1)],
        [integers(2, Dim("n", max=70001), 2, low=-5, high=6, dtype="int32")],
        calls=[Call(), Call(n=64), Call(n=65), Call(n=4097)],
        via="compile",
    )


@suite()
def ordering():
    yield Case(
        "topk",
        lambda x: [*x.topk(3), *x.topk(2, 0, largest=False)],
        [randn(4, Dim("n", min=4, max=100))],
        calls=[Call(route="sort"), Call(n=4), Call(n=65)],
    )
    yield Case(
        "nans_and_ties",
        lambda x: [
            *x.sort(stable=True),
            *x.sort(dim=0, descending=True, stable=True),
            *x.median(1),
            x.median(),
        ],
        [AWKWARD],
        via="compile",
    )
    yield Case(
        "order_statistics",
        lambda x, b: [
            *x.median(0, keepdim=True),
            *x.kthvalue(2, 1),
            x.argsort(1),
            b.sort().values,
            *x.topk(0),
        ],
        [randn(4, 5, 3), booleans(6)],
        via="compile",
    )
    yield Case(
        "long_and_stable",
        lambda i: [*i.sort(stable=True, descending=True), i.topk(100).values],
        [integers(2, Dim("n", min=101, max=5000), low=-40, high=40)],
        calls=[Call(), Call(n=128), Call(n=513), Call(n=4097)],
        via="compile",
    )
    yield Case(
        "searches",
        lambda x, edges, rows: [
            torch.bucketize(x, edges),
            torch.bucketize(x, edges, right=True, out_int32=True),
            torch.searchsorted(rows, x, side="right", sorter=rows.argsort()),
        ],
        [values([[-9, 0, 0.5, 2], [3, 7, INF, NAN]]), values([0.0, 2, 2, 3, 7]), randn(2, Dim("n", max=9))],
        via="compile",
    )
    yield Case(
        "repeats",
        lambda x, counts: x.repeat_interleave(counts, 0, output_size=6),
        [randn(4, 2), values([2, 0, 3, 1])],
        calls=[Call(), Call(None, values([2, 1, 3, 1]), error="out of range")],
        via="portable",
    )
    yield Case("vocabulary", lambda x: x.topk(5), [randn(1, 70001)], via="compile")
    yield Case(
        "dynamic_count", lambda x, y: x.topk(y.shape[0]), [randn(200), randn(Dim("k", max=90))], via="compile"
    )
