"""Q5_0: 5-bit codes around 16, and an f16 scale for each block."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import pack, unpack

CODE_PLANES = (
    Plane("low", DType.U8, 16, lambda r: r["qs"]),
    Plane("high", DType.U8, 4, lambda r: pack(unpack(r["qh"], 1, span=1), 1)),
)
CODES = "four_bits(block.low, quad) | (one_bit(block.high, quad) << 4u)"


def five_bit_codes(low: Array, high: Array) -> Array:
    return np.asarray(unpack(low, 4) | unpack(high, 1) << 4)


def _decode(low: Array, high: Array, scale: Array) -> Array:
    return np.asarray(scale * (five_bit_codes(low, high).view(np.int8) - 16))


FORMAT = WeightFormat(
    "q5_0",
    record=np.dtype([("d", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)]),
    planes=(*CODE_PLANES, Plane("scale", DType.F16, 1, lambda r: r["d"])),
    decode=_decode,
    bits=5,
    zero=16,
    codes=CODES,
    scale="block.scale",
)
