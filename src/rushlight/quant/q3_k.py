"""Q3_K: 3-bit codes around 4. Each 16 have a signed 6-bit scale, in a unit that eight blocks share."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import by_record, pack, unpack


def _steps(records: Array) -> Array:
    low, high = unpack(records["scales_l"], 4, span=8), unpack(records["scales_h"], 2, span=4)
    return np.asarray((low | high << 4).view(np.int8) - 32)


def _decode(low: Array, high: Array, steps: Array, unit: Array) -> Array:
    codes = (unpack(low, 2) | unpack(high, 1) << 2).view(np.int8) - 4
    return np.asarray(by_record(steps, unit) * codes.reshape(-1, 16))


FORMAT = WeightFormat(
    "q3_k",
    record=np.dtype(
        [("hmask", "u1", 32), ("qs", "u1", 64), ("scales_l", "u1", 8), ("scales_h", "u1", 4), ("d", "<f2")]
    ),
    planes=(
        Plane("low", DType.U8, 8, lambda r: pack(unpack(r["qs"], 2, span=32), 2)),
        Plane("high", DType.U8, 4, lambda r: pack(unpack(r["hmask"], 1, span=32), 1)),
        Plane("steps", DType.I8, 2, _steps),
        Plane("unit", DType.F16, 1, lambda r: r["d"], blocks=8),
    ),
    decode=_decode,
    bits=3,
    zero=4,
    codes="two_bits(block.low, quad) | (one_bit(block.high, quad) << 2u)",
    scale="block.unit * f32(block.steps[quad / 4u])",
    scales_per_block=2,
)
