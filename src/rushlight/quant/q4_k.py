"""Q4_K: 4-bit codes. Each block has a 6-bit scale and minimum, in units that eight blocks share."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import by_record, pack, unpack


def _steps(records: Array) -> Array:
    """A byte for each scale and minimum. In the file, the last four blocks' lie in the others' spare bits."""
    packed = np.ascontiguousarray(records["scales"].view("<u4").T)
    steps = np.empty((len(records), 8, 2), np.uint8)
    for which in range(2):
        first = packed[which] & 0x3F3F3F3F
        last = packed[2] >> 4 * which & 0x0F0F0F0F | packed[which] >> 2 & 0x30303030
        steps[:, :, which] = np.stack([first, last], axis=1).view(np.uint8)
    return steps


def rescale(codes: Array, steps: Array, units: Array) -> Array:
    return np.asarray(by_record(steps[:, 0], units[:, 0]) * codes - by_record(steps[:, 1], units[:, 1]))


FORMAT = WeightFormat(
    "q4_k",
    record=np.dtype([("dm", "<f2", 2), ("scales", "u1", 12), ("qs", "u1", 128)]),
    planes=(
        Plane("low", DType.U8, 16, lambda r: pack(unpack(r["qs"], 4, span=32), 4)),
        Plane("steps", DType.U8, 2, _steps),
        Plane("units", DType.F16, 2, lambda r: r["dm"], blocks=8),
    ),
    decode=lambda low, steps, units: rescale(unpack(low, 4), steps, units),
    bits=4,
    zero=0,
    codes="four_bits(block.low, quad)",
    scale="block.units.x * f32(block.steps.x)",
    minimum="block.units.y * f32(block.steps.y)",
)
