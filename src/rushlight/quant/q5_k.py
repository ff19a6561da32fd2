"""Q5_K: Q4_K with a fifth bit for each code."""

from dataclasses import replace

import numpy as np

from rushlight.core.dtypes import DType
from rushlight.quant import q4_k, q5_0
from rushlight.quant.format import Plane
from rushlight.quant.packing import pack, unpack

FORMAT = replace(
    q4_k.FORMAT,
    name="q5_k",
    record=np.dtype([("dm", "<f2", 2), ("scales", "u1", 12), ("qh", "u1", 32), ("qs", "u1", 128)]),
    planes=(*q4_k.FORMAT.planes, Plane("high", DType.U8, 4, lambda r: pack(unpack(r["qh"], 1, span=32), 1))),
    decode=lambda low, steps, units, high: q4_k.rescale(q5_0.five_bit_codes(low, high), steps, units),
    bits=5,
    codes=q5_0.CODES,
)
