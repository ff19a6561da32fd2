"""Random tensors of ggml's quantised types, most of which the `gguf` package decodes but cannot encode."""

import gguf
import numpy as np

# Where a record keeps its f16 scales.
_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


def random_blocks(kind, rows, columns, seed=0):
    """Bytes `[rows, bytes of a row]` with every code and scale bit at random, and products of about 1."""
    generator = np.random.default_rng([seed, rows, columns])
    span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    records = generator.integers(0, 256, (rows * columns // span, size), np.uint8)
    if kind == "MXFP4":
        records[:, 0] = generator.integers(-1, 2, len(records)) + 125 - int(np.log2(columns) / 2)
    else:
        halves = records[:, _HALVES[kind]].view(np.float16)
        halves[:] = generator.uniform(0.5, 1, halves.shape) * generator.choice([-1, 1], halves.shape)
        halves /= decoded(kind, records[:256]).std() * columns**0.5
    return records.reshape(rows, -1)


def decoded(kind, data):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
