"""Quantised weight formats, one to a module. `format.py` says what a module provides."""

from rushlight.quant import iq4_nl, iq4_xs, mxfp4, q2_k, q3_k, q4_0, q4_1, q4_k, q5_0, q5_1, q5_k, q6_k, q8_0
from rushlight.quant.format import BLOCK, Plane, WeightFormat

GGUF_FORMATS: dict[str, WeightFormat] = {
    module.FORMAT.name.upper(): module.FORMAT
    for module in (q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4)
}
"""By ggml's name for the type."""
