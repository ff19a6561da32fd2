"""Q8_0: signed bytes, and an f16 scale for each block. It is `weights="int8"` in GGUF's layout."""

from dataclasses import replace

import numpy as np

from rushlight.core.dtypes import DType
from rushlight.quant.format import Plane
from rushlight.quant.grouped import INT8

FORMAT = replace(
    INT8,
    name="q8_0",
    record=np.dtype([("d", "<f2"), ("qs", "i1", 32)]),
    planes=(Plane("codes", DType.I8, 32, lambda r: r["qs"]), Plane("scales", DType.F16, 1, lambda r: r["d"])),
)
