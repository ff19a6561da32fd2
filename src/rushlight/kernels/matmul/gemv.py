"""Products with few rows, as in decoding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rushlight.core import expr
from rushlight.ir.views import narrow
from rushlight.kernels.builder import Kernel, Unused
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.task import Declined, Launch, Route, at_most

MOST_ROWS = 16
_TOKENS_AT_ONCE = 4


@dataclass(frozen=True)
class Split:
    """How a workgroup divides its work."""

    threads: int
    lanes: int
    """Threads that share a weight row."""
    rows: int
    """Weight rows for each thread."""
    steps: int
    """The most 16-byte loads that a thread keeps in flight for each row."""

    @property
    def group_rows(self) -> int:
        return self.threads // self.lanes * self.rows


def one_row(product: Product) -> Route | Declined:
    return _route(product, "gemv", tokens=1, most=1)


def few_rows(product: Product) -> Route | Declined:
    return _route(product, "few_rows", tokens=_TOKENS_AT_ONCE, most=MOST_ROWS)


def _route(product: Product, algorithm: str, *, tokens: int, most: int) -> Route | Declined:
    name = product.kernel_name(algorithm)
    if product.batch != 1:
        return Declined(name, "the product is batched")
    if not isinstance(product.k, int) or not isinstance(product.n, int):
        return Declined(name, "the weight's shape is dynamic")
    if product.k == 0 or product.n == 0:
        return Declined(name, "the weight is empty")
    return Route(name, lambda: _launches(name, product, tokens), at_most(product.m, most))


def choose_split(weight_rows: int, blocks: int, tokens: int) -> Split:
    """Tuned on an H100 with Llama 3.2 1B's and Qwen3 0.6B's int4 shapes."""
    widest = max(8, 1 << blocks.bit_length() - 1)
    if tokens > 1:
        return Split(256, min(32, widest), rows=2, steps=2)
    if weight_rows >= 8192:  # There are workgroups to spare, so each does more with the x that it stages.
        return Split(256, min(32, widest), rows=4, steps=2)
    return Split(512, 64, rows=2, steps=4) if blocks >= 128 else Split(256, min(32, widest), rows=2, steps=4)


def _launches(name: str, product: Product, tokens: int) -> Iterator[Launch]:
    kernel = Kernel(name, product.task)
    if tokens > 1 and product.round_eps is not None:
        launches, product = product.prepared()
        yield from launches
    rounding, product = product.rounded_inline(kernel)
    k, n = expr.upper(product.k), expr.upper(product.n)
    packed = product.packed_int4(32)
    block = 32 if packed else min(16, 128 // product.weight_storage.bits)
    blocks = -(-k // block)
    split = choose_split(n * product.halves, blocks, tokens)
    split = replace(split, threads=kernel.threads(split.threads), lanes=kernel.threads(split.lanes))
    memory = product.task.profile.workgroup_bytes - (16 * split.threads if rounding else 0)
    while (chunk := _chunk(split, blocks, block, tokens, memory)) == 0:
        split = Split(split.threads // 2, max(8, split.lanes // 2), 2, split.steps)
    columns = split.group_rows // product.halves

    # One row needs no check, and then every layer of one shape shares a shader whatever M's bound is.
    m = product.m if tokens > 1 else 1
    kernel.reader("load_x", narrow(product.a, 1, 0, m), run=4, tile=(1, tokens, chunk * block))
    if product.gain is not None:
        kernel.reader("load_gain", product.gain, run=4, tile=(chunk * block,))
    if packed:
        codes, scales, group = packed
        kernel.raw_reader("load_codes", codes, 4)
        kernel.reader("load_scale", scales, tile=(1, Unused(columns), None if blocks % chunk else 1))
    else:
        kernel.reader("load_weight", product.b, run=block, tile=(1, Unused(columns), chunk * block))
    kernel.writer("store", shape=(1, m, n), tile=(1, tokens, columns))
    yield kernel.launch(
        "matmul/gemv",
        threads=split.threads,
        groups=expr.ceildiv(product.m, tokens) * -(-n // columns),
        flops=product.flops,
        lanes=split.lanes,
        rows=split.rows,
        tokens=tokens,
        token_groups=expr.ceildiv(m, tokens),
        block=block,
        blocks=blocks,
        chunk=chunk,
        passes=-(-blocks // chunk),
        packed=bool(packed),
        blocks_per_scale=group // block if packed else None,
        halves=product.halves,
        rounding=rounding,
        eps=product.eps_literal,
        n=n,
        k=k,
    )


def _chunk(split: Split, blocks: int, block: int, tokens: int, memory: int) -> int:
    """How many blocks of x to stage at once, in passes as even as can be. 0 if the split cannot fit."""
    fixed = (split.group_rows + 1) * (split.lanes + 1) + split.threads + block
    steps = min(split.steps, (memory // (4 * tokens) - fixed) // (split.lanes * block))
    if steps <= 0:
        return 0
    passes = -(-blocks // (steps * split.lanes))
    return -(-blocks // (passes * split.lanes)) * split.lanes
