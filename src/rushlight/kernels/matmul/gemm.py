"""Tiled products in f32, for any operands. Convolutions arrive here too, as products with their patches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rushlight.core import expr
from rushlight.ir.views import transpose
from rushlight.kernels.builder import Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route
from rushlight.quant import BLOCK


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of the result, and each thread's."""

    m: int
    n: int
    step: int
    thread_m: int
    thread_n: int
    slices: int = 1
    """Each step of K is split among this many sets of threads, so that a small tile has work for many."""

    @property
    def threads(self) -> int:
        return self.slices * self.m * self.n // (self.thread_m * self.thread_n)

    @property
    def nbytes(self) -> int:
        return 4 * self.step * (self.m + self.n)


# A larger tile does more with each load, but leaves a small product too few workgroups.
# Tuned on an H200 with BERT-base, ResNet-50 and Llama 3.2 1B.
TILES = [Tile(128, 128, 16, 8, 8), Tile(64, 64, 32, 4, 8)]
# The last route takes the first of these that the device has threads for. Quantised weights skip the first,
# since they are slower with 8 slices than with 4.
SMALLEST = [Tile(32, 32, 64, 4, 8, slices=8), Tile(32, 32, 64, 4, 8, slices=4), Tile(32, 32, 32, 4, 8)]


def tiled(product: Product) -> Iterator[Route | Declined]:
    profile, tuning = product.task.profile, product.task.tuning
    for tile in TILES:
        # Quantised weights are staged a whole block at a time.
        tile = replace(tile, step=BLOCK) if product.blocks else tile
        name = _name(product, tile)
        if tile.threads > profile.invocations or tile.nbytes > profile.workgroup_bytes:
            yield Declined(name, "the tile exceeds the device's workgroup limits")
        elif product.wastes_half(tile.m, tile.n):
            yield Declined(name, "half of each tile would be empty")
        else:
            when = product.fills(tuning.tile_groups, tile.m, tile.n)
            yield Route(name, partial(_launches, product, tile), when)
    *sliced, unsliced = SMALLEST[1:] if product.blocks else SMALLEST
    tile = next((tile for tile in sliced if tile.threads <= profile.invocations), unsliced)
    yield Route(_name(product, tile), partial(_launches, product, tile))


def _name(product: Product, tile: Tile) -> str:
    return product.kernel_name(f"gemm_{tile.m}x{tile.n}")


def _launches(product: Product, tile: Tile) -> list[Launch]:
    launches, product = product.prepared()
    kernel = product.kernel(_name(product, tile), tile.m)
    blocks, columns = product.blocks, tile.n // product.halves
    for reader, operand, rows in (("load_a", product.a, tile.m), ("load_b", product.b, columns)):
        if blocks and reader == "load_b":
            kernel.block_reader(reader, blocks, operand.shape, tile=(1, Unused(rows), Unused(tile.step)))
        elif product.runs_along_k(operand):
            kernel.reader(reader, operand, run=4, tile=(1, Unused(rows), tile.step))
        else:
            kernel.reader(reader, transpose(operand), run=4, tile=(1, tile.step, Unused(rows)))
    kernel.writer("store", shape=product.shape, run=4, tile=(1, tile.m, columns))
    tiles_m, tiles_n = product.tiles(tile.m, tile.n)
    launch = kernel.launch(
        "matmul/gemm",
        threads=tile.threads,
        groups=product.batch * tiles_m * tiles_n,
        flops=product.flops,
        tile_m=tile.m,
        tile_n=tile.n,
        step=tile.step,
        slices=tile.slices,
        thread_m=tile.thread_m // 4,
        thread_n=tile.thread_n // 4,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        steps=expr.ceildiv(product.k, tile.step),
        format=blocks and blocks.format,
        halves=product.halves,
        activation=product.activation,
        a_along_k=product.runs_along_k(product.a),
        b_along_k=product.runs_along_k(product.b),
    )
    return [*launches, launch]
