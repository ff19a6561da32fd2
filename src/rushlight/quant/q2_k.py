"""Q2_K: 2-bit codes. Each 16 have a 4-bit scale and minimum, in units that eight blocks share."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import by_record, pack, unpack


def _decode(codes: Array, steps: Array, units: Array) -> Array:
    scales, minima = by_record(steps & 15, units[:, 0]), by_record(steps >> 4, units[:, 1])
    return np.asarray(scales * unpack(codes, 2).reshape(-1, 16) - minima)


FORMAT = WeightFormat(
    "q2_k",
    record=np.dtype([("scales", "u1", 16), ("qs", "u1", 64), ("dm", "<f2", 2)]),
    planes=(
        Plane("codes", DType.U8, 8, lambda r: pack(unpack(r["qs"], 2, span=32), 2)),
        Plane("steps", DType.U8, 2, lambda r: r["scales"]),
        Plane("units", DType.F16, 2, lambda r: r["dm"], blocks=8),
    ),
    decode=_decode,
    bits=2,
    zero=0,
    codes="two_bits(block.codes, quad)",
    scale="block.units.x * f32(block.steps[quad / 4u] & 15)",
    minimum="block.units.y * f32(block.steps[quad / 4u] >> 4u)",
    scales_per_block=2,
)
