"""Products with few rows, as in decoding. They are bound by memory, so each weight is read once.

There is a workgroup or two for each of the GPU's cores. Each stages x in its memory once, and streams its
share of the weights past that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rushlight.core import expr
from rushlight.ir.views import narrow
from rushlight.kernels.builder import Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route
from rushlight.quant import BLOCK

_TOKENS_AT_ONCE = 4
# A weight with at most this many rows takes the rows of x in twos. On an H200, staging four then costs a
# workgroup more than decoding the weights again.
_FEW_WEIGHT_ROWS = 4096
_TEAM_SIZES = (32, 16, 8)
_MOST_TEAMS = 32
_SHORT_ROW = 8192
# Threads that stage a block of x together, eight elements to each.
_BLOCK_LANES = 4


@dataclass(frozen=True)
class Split:
    """How a workgroup divides its work. A segment of K has a block of 32 weights for each lane of a team."""

    tokens: int
    """Rows of x."""
    lanes: int
    """Threads that share a row of weights. They make a team."""
    teams: int
    rows: int
    """Rows of weights that a team takes at once. They make a set."""
    sets: int
    segments: int
    """How many of a set's segments a team loads in one step."""
    steps: int
    """How many steps the staged part of x serves."""
    shuffled: int
    """Neighbouring lanes that add their sums by subgroup shuffles, before workgroup memory does the rest."""
    in_planes: bool
    """Whether x is staged as 16-bit integers, for packed dot products."""

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def staged_blocks(self) -> int:
        return self.steps * self.segments * self.lanes

    @property
    def nbytes(self) -> int:
        staged = 16 * (5 if self.in_planes else 8) * (self.staged_blocks + 2)
        partials = (self.sets * self.rows + 1) * (self.lanes // self.shuffled | 1)
        return self.tokens * (staged + 4 * partials) + 4 * (self.tokens + 4) * (self.threads // self.shuffled)


def one_row(product: Product) -> Route | Declined:
    return _route(product, "gemv", tokens=1, most=1)


def few_rows(product: Product) -> Iterator[Route | Declined]:
    profile, tuning = product.task.profile, product.task.tuning
    has_rival = profile.matrix_size and tuning.tensor_products and tuning.split_groups and product.blocks
    most = tuning.few_rows_with_tensor_cores if has_rival else tuning.few_rows
    if not profile.integer_dots or not product.blocks or product.experts:
        yield _route(product, "few_rows", tokens=_TOKENS_AT_ONCE, most=most)
        return
    yield _route(product, "few_rows", tokens=2, most=2)
    tokens = 2 if product.most_weight_rows <= _FEW_WEIGHT_ROWS else _TOKENS_AT_ONCE
    yield _route(product, "few_rows", tokens=tokens, most=4, abreast=4 // tokens)
    if most > 4:
        yield _route(product, "few_rows", tokens=tokens, most=most, abreast=8 // tokens)


def _route(product: Product, algorithm: str, *, tokens: int, most: int, abreast: int = 1) -> Route | Declined:
    """For up to `most` rows of x, `tokens` to a workgroup. `abreast` such groups of rows share the cores."""
    name = product.kernel_name(algorithm)
    if product.batch != 1:
        return Declined(name, "the product is batched")
    if not isinstance(product.k, int) or not isinstance(product.n, int):
        return Declined(name, "the weight's shape is dynamic")
    if product.k == 0 or product.n == 0:
        return Declined(name, "the weight is empty")
    return Route(name, lambda: _launches(name, product, tokens, abreast), product.has_rows_at_most(most))


def _is_in_planes(product: Product) -> bool:
    """Whether x is staged as 16-bit integers, for packed dot products."""
    tuning, profile = product.task.tuning, product.task.profile
    can_stage = min(profile.subgroup_lanes, tuning.shuffle_lanes) >= _BLOCK_LANES
    return bool(product.blocks and profile.integer_dots and tuning.integer_planes and can_stage)


def _decodes_to_floats(product: Product, tokens: int) -> bool:
    """Whether quantised weights are decoded to floats for a single row of x.

    Decoding then takes about as long as loading, so the two must overlap.
    """
    return tokens == 1 and product.blocks is not None and not _is_in_planes(product)


def _team_sizes(product: Product, tokens: int) -> tuple[int, ...]:
    """The counts of lanes to try for a team, the best first.

    Where each team would decode only one row of weights, teams of twice the size come first. There are half
    as many, so each takes two rows, which share their reads of x.
    """
    teams, groups = _grid(product, _TEAM_SIZES[0], is_light=False)
    has_lone_rows = teams > 1 and product.most_weight_rows < 2 * groups * teams
    merges = has_lone_rows and _decodes_to_floats(product, tokens)
    return (2 * _TEAM_SIZES[0], *_TEAM_SIZES) if merges else _TEAM_SIZES


def _splits(product: Product, tokens: int, abreast: int, most_lanes: int) -> Iterator[Split]:
    """The best first, then ones that need less workgroup memory."""
    tuning, profile = product.task.tuning, product.task.profile
    blocks, weight_rows = -(-expr.upper(product.k) // BLOCK), product.most_weight_rows
    lanes = max(_BLOCK_LANES, min(most_lanes, 1 << (blocks - 1).bit_length()))
    shuffled = min(lanes, profile.subgroup_lanes, tuning.shuffle_lanes)
    in_planes = _is_in_planes(product)
    teams, groups = _grid(product, lanes, is_light=in_planes and tokens == 1)
    groups = -(-groups // abreast)

    loads = max(1, tuning.gemv_loads * 4 // max(4, product.weight_bits))
    loads = loads if tokens <= 2 else min(loads, 2)
    # The rows of a set share their reads of x, so there are as many as leave every team some work.
    wanted = min(2 if in_planes and tokens != 2 else 4, loads, max(1, weight_rows // (groups * teams)))
    rows = max(product.halves, 1 << wanted.bit_length() - 1)

    for passes in range(1, -(-blocks // lanes) + 1):
        staged = -(-blocks // (lanes * passes))
        segments = max(n for n in range(1, max(1, loads // rows) + 1) if -staged % n <= staged // 8)
        steps, sets = -(-staged // segments), -(-weight_rows // (rows * groups))
        # Fewer rows a workgroup cost less than another pass over x, down to a set for each team.
        while sets:
            yield Split(tokens, lanes, teams, rows, sets, segments, steps, shuffled, in_planes)
            sets = sets // 2 if sets >= 2 * teams or staged == 1 else 0


def _grid(product: Product, lanes: int, *, is_light: bool) -> tuple[int, int]:
    """A workgroup's teams, and the count of workgroups. A light thread takes half the registers."""
    tuning = product.task.tuning
    at_once = tuning.gemv_threads // (1 if is_light else 2)
    # Smaller workgroups start and finish sooner, but each must stage all of x.
    is_short = expr.upper(product.k) <= _SHORT_ROW
    wanted = tuning.gemv_threads // 2 if is_short else at_once
    threads = min(wanted, product.task.profile.invocations, _MOST_TEAMS * lanes)
    groups = tuning.gemv_groups * min(4 if is_short else 2, at_once // threads)
    if product.experts:  # A token's experts run side by side.
        groups = max(1, groups // max(1, expr.bounds(product.m)[0]))
    return max(1, threads // lanes), groups


def _launches(name: str, product: Product, tokens: int, abreast: int) -> Iterator[Launch]:
    kernel = product.kernel(name, tokens)
    if tokens > 1 and product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    rounding, product = product.rounded_inline(kernel)
    k, n, blocks = expr.upper(product.k), expr.upper(product.n), product.blocks
    sizes = _team_sizes(product, tokens)
    splits = (split for lanes in sizes for split in _splits(product, tokens, abreast, lanes))
    split = next(split for split in splits if split.nbytes <= product.task.profile.workgroup_bytes)
    columns, chunk = split.sets * split.rows // product.halves, split.staged_blocks * BLOCK
    run = BLOCK if blocks else min(16, 128 // product.weight_bits)

    # One row needs no check, and then every layer of one shape shares a shader whatever M's bound is.
    m = product.m if tokens > 1 or product.experts else 1
    token_groups, column_groups = product.tiles(tokens, split.sets * split.rows)
    kernel.reader("load_a", narrow(product.a, 1, 0, m), run=4, tile=(1, tokens, chunk))
    if product.gain is not None:
        kernel.reader("load_gain", product.gain, run=4, tile=(chunk,))
    if blocks:
        kernel.block_reader("load_b", blocks, product.b.shape, tile=(1, Unused(columns), Unused(chunk)))
    else:
        kernel.reader("load_b", product.b, run=run, tile=(1, Unused(columns), chunk))
    kernel.writer("store", shape=(1, m, n), tile=(1, tokens, columns))
    yield kernel.launch(
        "matmul/gemv",
        threads=split.threads,
        groups=token_groups * column_groups,
        flops=product.flops,
        subgroups=split.shuffled > 1,
        fetches_first=_decodes_to_floats(product, tokens),
        token_groups=token_groups if tokens > 1 else 1,
        passes=-(-k // chunk),
        staged_blocks=split.staged_blocks,
        format=blocks and blocks.format,
        run=run,
        halves=product.halves,
        activation=product.activation,
        rounding=rounding,
        eps=product.eps_literal,
        k=k,
        **vars(split),
    )
