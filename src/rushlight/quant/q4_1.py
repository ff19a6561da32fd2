"""Q4_1: 4-bit codes, and an f16 scale and offset for each block."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import unpack


def _decode(codes: Array, affine: Array) -> Array:
    return np.asarray(affine[:, :1] * unpack(codes, 4) + affine[:, 1:])


FORMAT = WeightFormat(
    "q4_1",
    record=np.dtype([("dm", "<f2", 2), ("qs", "u1", 16)]),
    planes=(
        Plane("codes", DType.U8, 16, lambda r: r["qs"]),
        Plane("affine", DType.F16, 2, lambda r: r["dm"]),
    ),
    decode=_decode,
    bits=4,
    zero=0,
    codes="four_bits(block.codes, quad)",
    scale="block.affine.x",
    minimum="-block.affine.y",
)
