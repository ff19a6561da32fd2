"""Q4_0: 4-bit codes around 8, and an f16 scale for each block."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import unpack


def _decode(codes: Array, scale: Array) -> Array:
    return np.asarray(scale * (unpack(codes, 4).view(np.int8) - 8))


FORMAT = WeightFormat(
    "q4_0",
    record=np.dtype([("d", "<f2"), ("qs", "u1", 16)]),
    planes=(Plane("codes", DType.U8, 16, lambda r: r["qs"]), Plane("scale", DType.F16, 1, lambda r: r["d"])),
    decode=_decode,
    bits=4,
    zero=8,
    codes="four_bits(block.codes, quad)",
    scale="block.scale",
)
