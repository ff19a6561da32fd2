"""Tiled products on tensor cores: f16 operands, summed in f32. For Apple's, they are widened to f32."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.views import reshape, transpose
from rushlight.kernels import subgroup_matrices
from rushlight.kernels.builder import Kernel, Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route, Stored, scratch
from rushlight.plan.profile import Profile
from rushlight.quant import BLOCK


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of the result, and how many subgroups divide it down and across."""

    m: int
    n: int
    step: int
    subgroups_m: int
    subgroups_n: int
    is_direct: bool = False
    """Whether subgroups load the activations' matrices straight from storage, and only weights are staged."""
    lookahead: int = 2
    """If so, how many matrices ahead along K."""

    def threads(self, profile: Profile) -> int:
        return self.subgroups_m * self.subgroups_n * profile.matrix_lanes

    def fits(self, profile: Profile) -> bool:
        """Each thread stages at least a block of weights, so wide subgroups rule out narrow tiles."""
        most_threads = min(profile.invocations, self.n * self.step // BLOCK)
        return self.threads(profile) <= most_threads and self.nbytes(profile) <= profile.workgroup_bytes

    def nbytes(self, profile: Profile) -> int:
        size, element = profile.matrix_size, 4 if profile.matrix_floats else 2

        def staged(rows: int, bands: int) -> int:
            return element * rows * self.step + 16 * max(rows, bands * self.step)

        operands = staged(self.n, self.subgroups_n) + (
            0 if self.is_direct else staged(self.m, self.subgroups_m)
        )
        spilled = self.subgroups_m * self.subgroups_n * size * (8 * size + 16)
        return operands + spilled + 4 * self.m


class Tiles(NamedTuple):
    short: dict[int, Tile]
    """For quantised weights and few rows of x, by the most rows that each serves."""
    long: list[Tile]
    """Largest first."""


# Both were tuned on an H200, with the shapes of Llama 3.2 1B and Llama 3.1 8B.
STAGED = Tiles(
    {32: Tile(32, 64, 64, 2, 2), 128: Tile(64, 128, 64, 1, 4)},
    [Tile(128, 128, 64, 2, 2), Tile(64, 128, 64, 1, 4), Tile(64, 64, 64, 2, 2)],
)
# Decoding and staging the weights is what costs, so these tiles are tall: each weight serves many rows.
_TALL = Tile(256, 64, 64, 4, 1, is_direct=True)
_HALF_AS_TALL = Tile(128, 64, 64, 4, 1, is_direct=True, lookahead=4)
DIRECT = Tiles(
    {32: STAGED.short[32], 64: replace(_HALF_AS_TALL, m=64), 128: _HALF_AS_TALL, 256: _TALL},
    [_TALL, _HALF_AS_TALL],
)
# In f32, these are the largest that fit the 32 KiB of Apple's GPUs. They have not been timed.
FLOATS = Tiles({32: STAGED.short[32]}, [Tile(64, 128, 32, 2, 2), STAGED.short[32]])
# A part of K that is any shorter would write more partial sums than it reads weights.
_LEAST_STEPS = 4


def on_tensor_cores(product: Product) -> Iterator[Route | Declined]:
    profile, tuning = product.task.profile, product.task.tuning
    name = product.kernel_name("tensor_gemm")
    if not profile.matrix_size:
        yield Declined(name, subgroup_matrices.ABSENT)
    elif not tuning.tensor_products:
        yield Declined(name, subgroup_matrices.TURNED_OFF)
    elif not product.has_quantized_weight and not product.is_half:
        yield Declined(name, 'the operands are f32; precision="f16" would allow it')
    elif product.has_quantized_weight and (product.batch != 1 or not expr.divides(8, product.k)):
        yield Declined(name, "the quantised product is batched, or K is not a multiple of 8")
    else:
        is_plain = product.has_quantized_weight and not product.experts
        is_direct = is_plain and expr.divides(_TALL.step, product.k) and _TALL.fits(profile)
        tiles = FLOATS if profile.matrix_floats else DIRECT if is_direct else STAGED
        if product.blocks and tuning.split_groups:
            yield from _short_routes(product, tiles.short)
        for tile in tiles.long:
            name, is_last = product.kernel_name(f"tensor_gemm_{tile.m}x{tile.n}"), tile is tiles.long[-1]
            # A direct tile waits for storage, which a second workgroup on the same core hides.
            when = 0 if is_last else product.fills(tuning.tile_groups * (1 + tile.is_direct), tile.m, tile.n)
            if not tile.fits(profile):
                yield Declined(name, "the tile exceeds the device's workgroup limits")
            elif not is_last and product.wastes_half(tile.m, tile.n):
                yield Declined(name, "half of each tile would be empty")
            else:
                yield Route(name, partial(_launches, name, product, tile), when)


def _short_routes(product: Product, tiles: Mapping[int, Tile]) -> Iterator[Route]:
    """Where one row of tiles would leave most of the GPU idle, K is split among more workgroups."""
    for most, tile in tiles.items():
        if not tile.fits(product.task.profile):
            continue
        groups = most // tile.m * expr.upper(product.tiles(tile.m, tile.n)[1])
        longest = expr.upper(product.k) // (tile.step * _LEAST_STEPS)
        splits = 1 if product.experts else min(product.task.tuning.split_groups // groups, longest)
        when = product.has_rows_at_most(most)
        if splits > 1:
            name = product.kernel_name(f"tensor_split_{tile.m}x{tile.n}")
            yield Route(name, partial(_split_launches, name, product, tile, most, splits), when)
        elif most == tile.m:
            name = product.kernel_name(f"tensor_gemm_{tile.m}x{tile.n}")
            yield Route(name, partial(_launches, name, product, tile), when)


def _split_launches(name: str, product: Product, tile: Tile, most: int, splits: int) -> Iterator[Launch]:
    """The parts of a gated product are those of a plain one, twice as wide. The gate waits for their sum."""
    steps = -(-expr.upper(product.k) // tile.step)
    splits, rows = -(-steps // -(-steps // splits)), expr.minimum(product.m, most)
    parts = scratch("parts", (splits, rows, product.halves * product.n))
    plain = replace(product, b=reshape(product.b, (1, parts.shape[2], product.k)), gated=False)
    yield from _launches(name, plain, tile, parts)

    kernel = Kernel("add_splits", product.task)
    kernel.reader(
        "load_part", reshape(parts(), (splits, rows, product.halves, product.n)), run=4, tile=(1, 1, 1, 4)
    )
    kernel.writer("store", shape=product.shape, run=4, tile=(1, 1, 4))
    quads, threads = expr.ceildiv(product.n, 4), kernel.threads(64)
    yield kernel.launch(
        "matmul/add_splits",
        threads=threads,
        groups=expr.ceildiv(rows * quads, threads),
        flops=expr.product(parts.shape),
        jobs=rows * quads,
        quads=quads,
        splits=splits,
        halves=product.halves,
        activation=product.activation,
    )


def _launches(name: str, product: Product, tile: Tile, parts: Stored | None = None) -> Iterator[Launch]:
    """Given `parts [splits, M, N]`, it stores there what each part of K adds."""
    profile, splits = product.task.profile, expr.upper(parts.shape[0]) if parts else 1
    steps = expr.ceildiv(product.k, tile.step * splits)
    # The multiple to which K is rounded up.
    depth = expr.upper(steps) * tile.step * splits if parts else tile.step
    kernel = product.kernel(name, tile.m)
    columns = tile.n // product.halves
    blocks, size, matrices = product.blocks, profile.matrix_size, None
    if product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    if product.has_quantized_weight:
        launch, halves, factors = _halve_rows(product, size if tile.is_direct else None)
        kernel.reader("load_factor", factors, tile=(tile.m,))
        if tile.is_direct:
            matrices = kernel.raw_array(halves, f"array<vec4u, {size * size // 8}>", written=False)
        else:
            product = replace(product, a=halves())
        yield launch
    operands = ("load_a", product.a, tile.m), ("load_b", product.b, columns)
    for reader, operand, rows in operands[tile.is_direct :]:
        if blocks and operand is product.b:
            edges = (1, Unused(columns), Unused(depth))
            kernel.block_reader("load_b", blocks, product.b.shape, tile=edges)
        elif product.runs_along_k(operand):
            kernel.half_reader(reader, operand, tile=(1, Unused(rows), depth))
        else:
            kernel.half_reader(reader, transpose(operand), tile=(1, tile.step, Unused(rows)))
    shape = parts.shape if parts else product.shape
    kernel.writer("store", parts or 0, shape=shape, run=4, tile=(1, tile.m, columns))
    if not product.experts:
        kernel.writer("store_within", parts or 0, shape=shape, run=4)
    tiles_m, tiles_n = product.tiles(tile.m, tile.n)
    yield kernel.launch(
        "matmul/tensor_cores",
        threads=tile.threads(profile),
        groups=splits * product.batch * tiles_m * tiles_n,
        flops=product.flops,
        **subgroup_matrices.options(profile),
        matrices=matrices,
        lookahead=tile.lookahead,
        m=shape[1],
        n=shape[2],
        k=product.k,
        has_inside=not product.experts,
        tile_m=tile.m,
        tile_n=tile.n,
        step=tile.step,
        subgroups_m=tile.subgroups_m,
        subgroups_n=tile.subgroups_n,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        steps=steps,
        is_split=parts is not None,
        halves=product.halves,
        activation=product.activation,
        a_along_k=product.runs_along_k(product.a),
        b_along_k=product.runs_along_k(product.b),
        format=blocks and blocks.format,
        scaled=product.has_quantized_weight,
    )


def _halve_rows(product: Product, size: int | None) -> tuple[Launch, Stored, Value]:
    """A dispatch that norms and rounds the activations, its results, and each row's factor.

    Given a `size`, the results are square matrices of that side, each in one piece.
    """
    kernel = Kernel("halve_rows", product.task)
    rows = expr.ceildiv(product.m, size) * size if size else product.m
    halves, factors = scratch("halves", (1, rows, product.k), DType.F16), scratch("factors", (product.m,))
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
        size=size,
        eps=product.eps_literal,
        format=product.blocks and product.blocks.format,
    )
    return launch, halves, factors()
