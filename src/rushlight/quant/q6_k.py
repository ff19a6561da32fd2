"""Q6_K: 6-bit codes around 32. Each 16 have a signed 8-bit scale, in a unit that eight blocks share."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import by_record, pack, unpack


def _decode(low: Array, high: Array, steps: Array, unit: Array) -> Array:
    codes = (unpack(low, 4) | unpack(high, 2) << 4).view(np.int8) - 32
    return np.asarray(by_record(steps, unit) * codes.reshape(-1, 16))


FORMAT = WeightFormat(
    "q6_k",
    record=np.dtype([("ql", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), ("d", "<f2")]),
    planes=(
        Plane("low", DType.U8, 16, lambda r: pack(unpack(r["ql"], 4, span=64), 4)),
        Plane("high", DType.U8, 8, lambda r: pack(unpack(r["qh"], 2, span=32), 2)),
        Plane("steps", DType.I8, 2, lambda r: r["scales"]),
        Plane("unit", DType.F16, 1, lambda r: r["d"], blocks=8),
    ),
    decode=_decode,
    bits=6,
    zero=32,
    codes="four_bits(block.low, quad) | (two_bits(block.high, quad) << 4u)",
    scale="block.unit * f32(block.steps[quad / 4u])",
    scales_per_block=2,
)
