"""IQ4_XS: IQ4_NL's indices. Each block has a signed 6-bit scale, in a unit that eight blocks share."""

from dataclasses import replace

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant import iq4_nl
from rushlight.quant.format import Plane
from rushlight.quant.packing import by_record, unpack


def _steps(records: Array) -> Array:
    low, high = unpack(records["scales_l"], 4, span=1), unpack(records["scales_h"], 2, span=1)
    return np.asarray((low | high << 4).view(np.int8) - 32)


FORMAT = replace(
    iq4_nl.FORMAT,
    name="iq4_xs",
    record=np.dtype([("d", "<f2"), ("scales_h", "u1", 2), ("scales_l", "u1", 4), ("qs", "u1", 128)]),
    planes=(
        Plane("indices", DType.U8, 16, lambda r: r["qs"]),
        Plane("step", DType.I8, 1, _steps),
        Plane("unit", DType.F16, 1, lambda r: r["d"], blocks=8),
    ),
    decode=lambda indices, step, unit: iq4_nl.FORMAT.decode(indices, by_record(step, unit)),
    scale="block.unit * f32(block.step)",
)
