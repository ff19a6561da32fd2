"""Products with few rows, as in decoding. They are bound by memory, so each weight is read once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rushlight.core import expr
from rushlight.ir.views import narrow
from rushlight.kernels.builder import Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route
from rushlight.quant import BLOCK

_TOKENS_AT_ONCE = 4


@dataclass(frozen=True)
class Split:
    """How a workgroup divides its work."""

    tokens: int
    """Rows of x."""
    lanes: int
    """Threads that share a row of weights, each taking 32 of them at a time. They make a team."""
    teams: int
    rows: int
    """Rows of weights that a team takes at once."""
    rounds: int
    """How many times it does so."""
    shuffled: int
    """Neighbouring lanes that add their sums by subgroup shuffles, before workgroup memory does the rest."""

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def group_rows(self) -> int:
        return self.teams * self.rows * self.rounds

    @property
    def nbytes(self) -> int:
        partials = (self.group_rows + self.teams) * (self.lanes // self.shuffled + 1)
        return 4 * self.tokens * (BLOCK * (self.lanes + 1) + partials)


def one_row(product: Product) -> Route | Declined:
    return _route(product, "gemv", tokens=1, most=1)


def few_rows(product: Product) -> Route | Declined:
    profile, tuning = product.task.profile, product.task.tuning
    has_rival = profile.matrix_size and tuning.tensor_products and tuning.split_groups and product.blocks
    most = tuning.few_rows_with_tensor_cores if has_rival else tuning.few_rows
    return _route(product, "few_rows", tokens=_TOKENS_AT_ONCE, most=most)


def _route(product: Product, algorithm: str, *, tokens: int, most: int) -> Route | Declined:
    name = product.kernel_name(algorithm)
    if product.batch != 1:
        return Declined(name, "the product is batched")
    if not isinstance(product.k, int) or not isinstance(product.n, int):
        return Declined(name, "the weight's shape is dynamic")
    if product.k == 0 or product.n == 0:
        return Declined(name, "the weight is empty")
    return Route(name, lambda: _launches(name, product, tokens), product.has_rows_at_most(most))


def _splits(product: Product, tokens: int) -> Iterator[Split]:
    """The best first, then ones that need less workgroup memory."""
    tuning, profile = product.task.tuning, product.task.profile
    blocks, weight_rows = -(-expr.upper(product.k) // BLOCK), expr.upper(product.n) * product.halves
    if product.experts:  # A token's experts run side by side.
        weight_rows *= max(1, expr.bounds(product.m)[0])
    threads = min(tuning.gemv_threads, profile.invocations)
    rows = tuning.gemv_rows // max(1, product.weight_bits // 4)
    if tokens > 1 and not profile.subgroups:  # Every lane's sums would crowd x out of workgroup memory.
        rows //= 2
    rows = max(rows, product.halves)
    most_lanes = min(threads, tuning.gemv_lanes)
    while True:
        passes = -(-blocks // most_lanes)
        lanes = min(most_lanes, -(-blocks // (4 * passes)) * 4)
        shuffled = math.gcd(lanes, profile.subgroup_lanes, tuning.shuffle_lanes)
        teams = min(threads // lanes, 16)
        wanted = min(tuning.gemv_rounds, -(-weight_rows // (teams * rows * tuning.gemv_groups)))
        for rounds in range(wanted, wanted // 2 if lanes > 16 else 0, -1):
            yield Split(tokens, lanes, teams, rows, rounds, shuffled)
        most_lanes, threads = max(4, most_lanes // 2), threads // 2 if lanes <= 16 else threads


def _launches(name: str, product: Product, tokens: int) -> Iterator[Launch]:
    kernel = product.kernel(name, tokens)
    if tokens > 1 and product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    rounding, product = product.rounded_inline(kernel)
    k, n, blocks = expr.upper(product.k), expr.upper(product.n), product.blocks
    memory = product.task.profile.workgroup_bytes
    split = next(s for s in _splits(product, tokens) if s.nbytes + 16 * s.threads * bool(rounding) <= memory)
    columns, chunk = split.group_rows // product.halves, split.lanes * BLOCK
    run = BLOCK if blocks else min(16, 128 // product.weight_bits)

    # One row needs no check, and then every layer of one shape shares a shader whatever M's bound is.
    m = product.m if tokens > 1 or product.experts else 1
    token_groups, column_groups = product.tiles(tokens, split.group_rows)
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
        token_groups=token_groups if tokens > 1 else 1,
        passes=-(-k // chunk),
        format=blocks and blocks.format,
        run=run,
        halves=product.halves,
        activation=product.activation,
        rounding=rounding,
        eps=product.eps_literal,
        k=k,
        **vars(split),
    )
