"""Tiled products on tensor cores: f16 operands, summed in f32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.views import transpose
from rushlight.kernels import subgroup_matrices
from rushlight.kernels.builder import Kernel, Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route, scratch


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of the result, and how many subgroups divide it down and across."""

    m: int
    n: int
    step: int
    subgroups_m: int
    subgroups_n: int

    def nbytes(self, matrix_size: int) -> int:
        bands = (self.m, self.subgroups_m), (self.n, self.subgroups_n)
        staged = sum(
            2 * (rows * self.step + 8 * max(rows, subgroups * self.step)) for rows, subgroups in bands
        )
        return staged + self.subgroups_m * self.subgroups_n * matrix_size * (8 * matrix_size + 16)


# Largest first. Tuned on an H200 with Llama 3.2 1B's shapes, where a step of 32 reaches 3/4 of 64's speed.
TILES = [Tile(128, 128, 64, 2, 2), Tile(64, 128, 64, 1, 4), Tile(64, 64, 64, 2, 2)]
ENOUGH_GROUPS = 128


def on_tensor_cores(product: Product) -> Iterator[Route | Declined]:
    profile = product.task.profile
    name = product.kernel_name("tensor_gemm")
    if not profile.matrix_size:
        yield Declined(name, subgroup_matrices.ABSENT)
    elif product.quantized is None and not product.is_half:
        yield Declined(name, 'the operands are f32; precision="f16" would allow it')
    elif product.quantized is not None and (product.batch != 1 or not expr.divides(8, product.k)):
        yield Declined(name, "the quantised product is batched, or K is not a multiple of 8")
    else:
        for tile in TILES:
            name = product.kernel_name(f"tensor_gemm_{tile.m}x{tile.n}")
            threads = tile.subgroups_m * tile.subgroups_n * profile.matrix_lanes
            when = 0 if tile is TILES[-1] else product.fills(ENOUGH_GROUPS, tile.m, tile.n)
            if threads > profile.invocations or tile.nbytes(profile.matrix_size) > profile.workgroup_bytes:
                yield Declined(name, "the tile exceeds the device's workgroup limits")
            elif tile is not TILES[-1] and product.wastes_half(tile.m, tile.n):
                yield Declined(name, "half of each tile would be empty")
            else:
                yield Route(name, partial(_launches, name, product, tile), when)


def _launches(name: str, product: Product, tile: Tile) -> Iterator[Launch]:
    profile = product.task.profile
    kernel = product.kernel(name, tile.m)
    columns = tile.n // product.halves
    blocks = product.blocks
    if product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    if product.quantized is not None:
        launch, product, factors = _halve_rows(product)
        kernel.reader("load_factor", factors, tile=(tile.m,))
        yield launch
    for reader, operand, rows in (("load_a", product.a, tile.m), ("load_b", product.b, columns)):
        if blocks and operand is product.b:
            edges = (1, Unused(columns), Unused(tile.step))
            kernel.block_reader("load_b", blocks, product.b.shape, tile=edges)
        elif product.runs_along_k(operand):
            kernel.half_reader(reader, operand, tile=(1, Unused(rows), tile.step))
        else:
            kernel.half_reader(reader, transpose(operand), tile=(1, tile.step, Unused(rows)))
    kernel.writer("store", shape=product.shape, run=4, tile=(1, tile.m, columns))
    tiles_m, tiles_n = product.tiles(tile.m, tile.n)
    yield kernel.launch(
        "matmul/tensor_cores",
        threads=tile.subgroups_m * tile.subgroups_n * profile.matrix_lanes,
        groups=product.batch * tiles_m * tiles_n,
        flops=product.flops,
        enables=subgroup_matrices.ENABLES,
        size=profile.matrix_size,
        lanes=profile.matrix_lanes,
        tile_m=tile.m,
        tile_n=tile.n,
        step=tile.step,
        subgroups_m=tile.subgroups_m,
        subgroups_n=tile.subgroups_n,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        steps=expr.ceildiv(product.k, tile.step),
        halves=product.halves,
        activation=product.activation,
        a_along_k=product.runs_along_k(product.a),
        b_along_k=product.runs_along_k(product.b),
        format=blocks and blocks.format,
        scaled=product.quantized is not None,
    )


def _halve_rows(product: Product) -> tuple[Launch, Product, Value]:
    """A dispatch that norms and rounds the activations; the product that remains; and each row's factor."""
    kernel = Kernel("halve_rows", product.task)
    halves, factors = scratch("halves", product.a.shape, DType.F16), scratch("factors", (product.m,))
    kernel.reader("load", product.a, run=8)
    if product.gain is not None:
        kernel.reader("load_gain", product.gain, run=8)
    kernel.writer("store_factor", factors)
    launch = kernel.launch(
        "matmul/halve_rows",
        threads=kernel.threads(max(32, min(256, expr.upper(product.k) // 16))),
        groups=product.m,
        flops=product.m * product.k,
        halves=kernel.raw_array(halves, "vec4u"),
        runs=product.k // 8,
        k=product.k,
        eps=product.eps_literal,
        format=product.blocks and product.blocks.format,
    )
    return launch, replace(product, a=halves(), gain=None), factors()
