"""Products for software adapters, where a barrier costs more than the loads that it would save."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rushlight.core import expr
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Launch, Route


def in_registers(product: Product) -> Iterator[Route]:
    for algorithm, rows, when in (("gemv", 1, product.has_rows_at_most(1)), ("gemm", 8, 0)):
        name = product.kernel_name(algorithm)
        yield Route(name, partial(_launches, f"{name}_cpu", product, rows), when)


def _launches(name: str, product: Product, rows: int) -> Iterator[Launch]:
    kernel = product.kernel(name, rows)
    if rows > 1 and product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    rounding, product = product.rounded_inline(kernel)
    run = 8 if product.weight_bits < 32 and expr.divides(8, product.k) else 4
    kernel.reader("load_a", product.a, run=run, tile=(1, rows, run))
    kernel.reader("load_b", product.b, run=run, tile=(1, 4, run))
    if product.gain is not None:
        kernel.reader("load_gain", product.gain, run=run, tile=(run,))
    kernel.writer("store", shape=product.shape, run=4, tile=(1, rows, 4))
    tiles_m, quads = product.tiles(rows, 4 * product.halves)
    jobs, threads = product.batch * tiles_m * quads, kernel.threads(16)
    yield kernel.launch(
        "matmul/registers",
        threads=threads,
        groups=expr.ceildiv(jobs, threads),
        flops=product.flops,
        jobs=jobs,
        rows=rows,
        quads=quads,
        tiles_m=tiles_m,
        run=run,
        runs=expr.ceildiv(product.k, run),
        k=product.k,
        halves=product.halves,
        activation=product.activation,
        rounding=rounding,
        eps=product.eps_literal,
    )
