"""Tiled products in 8-bit integers, for narrow weights on a GPU with no tensor cores.

Activations are rounded to 8 bits with a scale for each block, and `dot4I8Packed` does four products at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.kernels.builder import Kernel, Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route, Stored, scratch
from rushlight.quant import BLOCK

_WIDEST_WEIGHTS = 6
# A rounded block is 8 words of codes, its scale, the sum of each half, and a word of padding.
_BLOCK_WORDS = 12
# A thread sums 8 rows by 4 columns. With a step of 2 blocks, the smaller tile fits every device.
_THREAD_ROWS, _THREAD_COLUMNS, _THREADS_ACROSS, _STEP = 8, 4, 16, 2
# Unused vec4s after a staged block's codes, and again after its factors.
_GAP = 4
_TILE_N = _THREAD_COLUMNS * _THREADS_ACROSS


def in_integers(product: Product) -> Iterator[Route | Declined]:
    profile, tuning = product.task.profile, product.task.tuning
    name = product.kernel_name("integer_gemm")
    if not profile.integer_dots or not tuning.integer_products:
        yield Declined(name, "activations are rounded only for language models, on a GPU that gains by it")
    elif not product.blocks or product.batch != 1 or product.weight_bits > _WIDEST_WEIGHTS:
        yield Declined(name, f"the weights are not blocks of up to {_WIDEST_WEIGHTS} bits")
    else:
        for rows in (128, 64):
            name = product.kernel_name(f"integer_gemm_{rows}x{_TILE_N}")
            when = product.fills(tuning.tile_groups, rows, _TILE_N) if rows > 64 else 0
            if _threads(rows) <= profile.invocations and _nbytes(rows) <= profile.workgroup_bytes:
                yield Route(name, partial(_launches, name, product, rows), when)


def _threads(rows: int) -> int:
    return rows // _THREAD_ROWS * _THREADS_ACROSS


def _nbytes(rows: int) -> int:
    return _STEP * (4 * _BLOCK_WORDS * (rows + _TILE_N) + 2 * 16 * _GAP)


def _launches(name: str, product: Product, rows: int) -> Iterator[Launch]:
    blocks, columns = product.blocks, _TILE_N // product.halves
    assert blocks is not None
    if product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    rounded = scratch("blocks", (1, product.m, product.k // BLOCK * _BLOCK_WORDS), DType.I32)
    yield _round_blocks(product, rounded, evens_first=blocks.format.evens_first)

    kernel = product.kernel(name, rows)
    kernel.reader("load_a", rounded(), run=_BLOCK_WORDS, tile=(1, Unused(rows), _STEP * _BLOCK_WORDS))
    kernel.block_reader("load_b", blocks, product.b.shape, tile=(1, Unused(columns), Unused(_STEP * BLOCK)))
    kernel.writer("store", shape=product.shape, tile=(1, rows, columns))
    tiles_m, tiles_n = product.tiles(rows, _TILE_N)
    yield kernel.launch(
        "matmul/integers",
        threads=_threads(rows),
        groups=tiles_m * tiles_n,
        flops=product.flops,
        tile_m=rows,
        tile_n=_TILE_N,
        thread_m=_THREAD_ROWS,
        thread_n=_THREAD_COLUMNS,
        step=_STEP,
        gap=_GAP,
        steps=expr.ceildiv(product.k, _STEP * BLOCK),
        tiles_m=tiles_m,
        format=blocks.format,
        halves=product.halves,
        activation=product.activation,
    )


def _round_blocks(product: Product, rounded: Stored, *, evens_first: bool) -> Launch:
    kernel = Kernel("round_blocks", product.task)
    kernel.reader("load", product.a, run=8)
    if product.gain is not None:
        kernel.reader("load_gain", product.gain, run=8)
    kernel.writer("store", rounded, run=4)
    return kernel.launch(
        "matmul/round_blocks",
        threads=kernel.threads(max(32, min(128, expr.upper(product.k) // BLOCK))),
        groups=product.m,
        flops=product.m * product.k,
        k=product.k,
        eps=product.eps_literal,
        evens_first=evens_first,
    )
