"""Q5_1: Q5_0's codes, and an f16 scale and offset for each block."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant import q5_0
from rushlight.quant.format import Plane, WeightFormat


def _decode(low: Array, high: Array, affine: Array) -> Array:
    return np.asarray(affine[:, :1] * q5_0.five_bit_codes(low, high) + affine[:, 1:])


FORMAT = WeightFormat(
    "q5_1",
    record=np.dtype([("dm", "<f2", 2), ("qh", "u1", 4), ("qs", "u1", 16)]),
    planes=(*q5_0.CODE_PLANES, Plane("affine", DType.F16, 2, lambda r: r["dm"])),
    decode=_decode,
    bits=5,
    zero=0,
    codes=q5_0.CODES,
    scale="block.affine.x",
    minimum="-block.affine.y",
)
