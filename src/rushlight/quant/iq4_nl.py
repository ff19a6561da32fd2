"""IQ4_NL: 4-bit indices into a table of unevenly spaced levels, and an f16 scale for each block."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import unpack

LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)

# Indexing an array would go through memory. This picks in registers, for four indices at once: each of an
# index's bits halves the candidates, which are kept as unsigned bytes.
_CANDIDATES = [
    f"vec4u{tuple(four)} * 0x01010101u" for four in (LEVELS.reshape(4, 4).astype(int) + 128).tolist()
]
_FUNCTIONS = f"""
fn iq4_levels(indices: u32) -> u32 {{
  let set_bits = ((vec4u(indices) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(0x01010101u)) * 255u;
  let early = (({_CANDIDATES[0]}) & ~set_bits.zzzz) | (({_CANDIDATES[1]}) & set_bits.zzzz);
  let late = (({_CANDIDATES[2]}) & ~set_bits.zzzz) | (({_CANDIDATES[3]}) & set_bits.zzzz);
  let four = (early & ~set_bits.wwww) | (late & set_bits.wwww);
  let two = (four.xy & ~set_bits.yy) | (four.zw & set_bits.yy);
  return (two.x & ~set_bits.x) | (two.y & set_bits.x);
}}
"""


def _decode(indices: Array, scale: Array) -> Array:
    return np.asarray(scale * LEVELS[unpack(indices, 4)])


FORMAT = WeightFormat(
    "iq4_nl",
    record=np.dtype([("d", "<f2"), ("qs", "u1", 16)]),
    planes=(
        Plane("indices", DType.U8, 16, lambda r: r["qs"]),
        Plane("scale", DType.F16, 1, lambda r: r["d"]),
    ),
    decode=_decode,
    bits=8,
    zero=128,
    codes="iq4_levels(four_bits(block.indices, quad))",
    scale="block.scale",
    functions=_FUNCTIONS,
)
