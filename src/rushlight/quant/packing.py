"""Values of 1, 2 or 4 bits in bytes, on the host and on the device.

All the formats pack them one way, in stretches of `span` bytes: the lowest bits of those bytes hold the
first `span` values, the next bits the next `span`, and so on. One mask then frees four neighbours in a word.
"""

from __future__ import annotations

import numpy as np

from rushlight.core.dtypes import Array

WGSL = """
// A quad of a block's 4-bit values, which are packed with a span of 16 bytes.
fn four_bits(words: vec4u, quad: u32) -> u32 { return (words[quad % 4u] >> (quad / 4u * 4u)) & 0x0f0f0f0fu; }
// The same for 2-bit and 1-bit values, whose span is 4 bytes.
fn two_bits(words: vec2u, quad: u32) -> u32 { return (words[quad / 4u] >> (quad % 4u * 2u)) & 0x03030303u; }
fn one_bit(word: u32, quad: u32) -> u32 { return (word >> quad) & 0x01010101u; }
"""

_DEVICE_SPANS = {4: 16, 2: 4, 1: 4}


def unpack(packed: Array, bits: int, span: int | None = None) -> Array:
    """A byte for each value, with a row for each row of `packed`. The default span is the device's."""
    data, stretch = np.ascontiguousarray(packed).reshape(-1), f"V{span or _DEVICE_SPANS[bits]}"
    values = np.empty((data.view(stretch).size, 8 // bits), stretch)
    for place in range(8 // bits):
        values[:, place] = (data >> place * bits & (1 << bits) - 1).view(stretch)
    return values.view(np.uint8).reshape(len(packed), -1)


def pack(values: Array, bits: int) -> Array:
    """Bytes as the device holds them."""
    stretches = values.reshape(-1).view(f"V{_DEVICE_SPANS[bits]}").reshape(-1, 8 // bits)
    packed = stretches[:, 0].copy().view(np.uint8)
    for place in range(1, 8 // bits):
        packed |= stretches[:, place].copy().view(np.uint8) << place * bits
    return packed


def by_record(values: Array, scales: Array) -> Array:
    """`values` times the scale of their record, with a row for each value, ready to scale a run of codes."""
    return (values.reshape(len(scales), -1) * scales.reshape(-1, 1)).reshape(-1, 1)
