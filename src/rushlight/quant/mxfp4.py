"""MXFP4: 4-bit floats, and a power of two for each block. Doubled, the floats are small integers."""

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.quant.format import Plane, WeightFormat
from rushlight.quant.packing import unpack

_MAGNITUDES = np.array([0, 1, 2, 3, 4, 6, 8, 12], np.int8)

_FUNCTIONS = """
// Four floats, each doubled, plus 12. Magnitudes 5, 6 and 7 stand for 6, 8 and 12.
fn mxfp4_levels(floats: u32) -> u32 {
  let bits = (vec4u(floats) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(0x01010101u);
  let magnitudes = (floats & 0x07070707u) + (floats & (bits.z * 3u)) + (bits.x & bits.y & bits.z) * 2u;
  return 0x0c0c0c0cu + magnitudes - (magnitudes & (bits.w * 15u)) * 2u;
}

// 2 to the power of `exponent - 128`. The two smallest are subnormal.
fn mxfp4_power(exponent: u32) -> f32 {
  return bitcast<f32>(select((exponent - 1u) << 23u, 0x00200000u << (exponent & 1u), exponent < 2u));
}
"""


def _decode(floats: Array, exponent: Array) -> Array:
    doubled = np.concatenate([_MAGNITUDES, -_MAGNITUDES])[unpack(floats, 4)]
    return np.asarray(np.ldexp(doubled.astype(np.float32), exponent.astype(np.int32) - 128))


FORMAT = WeightFormat(
    "mxfp4",
    record=np.dtype([("e", "u1"), ("qs", "u1", 16)]),
    planes=(
        Plane("floats", DType.U8, 16, lambda r: r["qs"]),
        Plane("exponent", DType.U8, 1, lambda r: r["e"]),
    ),
    decode=_decode,
    bits=5,
    zero=12,
    codes="mxfp4_levels(four_bits(block.floats, quad))",
    scale="mxfp4_power(u32(block.exponent))",
    functions=_FUNCTIONS,
)
