"""int4 and int8: signed codes, with one scale for each group of neighbours in a row.

PyTorch's quantised weights have this form, and it is the one that Rushlight quantises checkpoints to.
"""

from __future__ import annotations

import numpy as np

from rushlight.core.dtypes import Array, DType, pack_int4
from rushlight.quant.format import BLOCK, Plane, WeightFormat

METHOD = 3
"""Raise it whenever the results change, so that cached ones are made again."""

# How far from zero to try placing a group's largest weight. Q4_0 always takes 8.
_REACHES = (7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5)
_TINY = np.float32(1e-30)


def grouped(dtype: DType, group: int) -> WeightFormat:
    """`dtype` is int4 or int8, and `group` is a whole number of blocks."""
    is_int4 = dtype is DType.I4
    return WeightFormat(
        dtype.value,
        planes=(Plane("codes", dtype, BLOCK), Plane("scales", DType.F16, 1, blocks=group // BLOCK)),
        decode=lambda codes, scales: codes.reshape(len(scales), -1) * scales,
        bits=dtype.bits,
        zero=1 << dtype.bits - 1,
        codes="(block.codes[quad / 2u] >> (quad % 2u * 4u)) & 0x0f0f0f0fu"
        if is_int4
        else "block.codes[quad / 4u][quad % 4u] ^ 0x80808080u",
        scale="block.scales",
        group=group,
        evens_first=is_int4,
    )


INT4, INT8 = grouped(DType.I4, BLOCK), grouped(DType.I8, BLOCK)


def quantize(rows: Array, dtype: DType) -> tuple[Array, Array]:
    """The codes (packed, for int4) and the scales of f32 rows. NaN or overflow shows in the scales."""
    # With one group to a column, NumPy's reductions run along whole vectors.
    groups = np.ascontiguousarray(rows.reshape(-1, BLOCK).T)
    highest, lowest = groups.max(axis=0), groups.min(axis=0)
    with np.errstate(all="ignore"):
        if dtype is DType.I8:
            scales = (np.maximum(highest, -lowest) / 127).astype(np.float16)
            codes = _round(groups * _reciprocal(scales), -127, 127)
        else:
            scales = _search_scales(groups, np.where(highest > -lowest, highest, lowest)).astype(np.float16)
            codes = _round(groups * _reciprocal(scales), -8, 7)
        flat = codes.astype(np.int8).T.reshape(-1)
    return pack_int4(flat) if dtype is DType.I4 else flat, scales


def _search_scales(groups: Array, largest: Array) -> Array:
    """Of the least-squares scales for a few roundings, the one that leaves the smallest error.

    Each weight's error counts in proportion to its square. Plain squared error would clip the large weights,
    and on SmolLM2 that gives a worse perplexity than no search at all. A scale takes the sign that puts the
    largest weight on the side of -8, which has one code more.
    """
    # Fresh temporaries would spend twice as long in page faults as the arithmetic takes.
    relative, importance, codes, weighted = np.empty((4, *groups.shape), np.float32)
    np.square(np.multiply(groups, _reciprocal(-largest), out=relative), out=importance)
    best, best_fit = np.zeros_like(largest), np.zeros_like(largest)
    for reach in _REACHES:
        _round(np.multiply(relative, reach, out=codes), -8, 7)
        np.multiply(codes, importance, out=weighted)
        overlap = np.einsum("ij,ij->j", weighted, relative)
        scales = overlap / np.maximum(np.einsum("ij,ij->j", weighted, codes), 1)
        fit = scales * overlap
        best, best_fit = np.where(fit > best_fit, scales, best), np.maximum(fit, best_fit)
    return np.asarray(best * -largest)


def _reciprocal(x: Array) -> Array:
    wide = x.astype(np.float32)
    return np.where(np.abs(wide) > _TINY, 1 / wide, np.float32(0))


def _round(x: Array, low: int, high: int) -> Array:
    """In place."""
    return np.clip(np.rint(x, out=x), low, high, out=x)
