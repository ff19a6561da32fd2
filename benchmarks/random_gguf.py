"""Writes a GGUF file of a well-known model's shapes with random weights, for every runtime to read.

python -m benchmarks.random_gguf llama-3.1-8b Q4_K_M model.gguf
"""

import argparse
import math
import re
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.vocabulary import make_vocabulary
from rushlight import models
from rushlight.checkpoints.gguf_tensors import stored_as
from rushlight.checkpoints.random_tensors import SHAPES
from tests.support.checkpoints import shapes_of
from tests.support.ggml_blocks import random_blocks
from tests.support.gguf_files import Writer, rope_settings
from tests.support.gguf_layouts import LAYOUTS, gemma4_tensors

QUANTIZATIONS = ("Q4_0", "Q4_K_M", "Q8_0", "F16")
# A prime. Rows are drawn once and repeated, since drawing them all would take minutes.
_DISTINCT_ROWS = 1009


def write_gguf(config: dict[str, Any], path: Path, quantization: str = "Q4_0") -> Path:
    """Its vocabulary is made up, and has the real one's size."""
    if rope_settings(config)["rope_type"] == "llama3":  # GGUF keeps that in a tensor, and it costs no time.
        config = config | {"rope_scaling": None}
    layout, vocabulary = LAYOUTS[config["model_type"]], make_vocabulary(config["vocab_size"])
    writer = Writer(path, gguf.MODEL_ARCH_NAMES[layout.architecture], use_temp_file=True)
    layout.settings(writer, config)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])
    names = models.from_config(config).gguf_names()
    shapes = {stored_as(names, name).name: shape for name, shape in shapes_of(config).items()}
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    for name, divisors in (
        gemma4_tensors({}, config) if config["model_type"] == "gemma4_text" else {}
    ).items():
        writer.add_tensor(name, divisors.astype(np.float32))
    for name, asked in shapes.items():
        shape = tuple(size for size in asked if size > 1) or (1,)
        kind = _type_of(name, shape, quantization, config["num_hidden_layers"], is_head=name == head)
        if config["model_type"] == "gpt_oss" and name.endswith("_exps.weight"):  # They are published only so.
            kind = "MXFP4"
        writer.add_tensor(name, _tensor(name, shape, kind), raw_dtype=gguf.GGMLQuantizationType[kind])
    return writer.finish()


def _type_of(name: str, shape: tuple[int, ...], quantization: str, layers: int, *, is_head: bool) -> str:
    """Q4_K_M gives 6 bits to the head, and to the value and down projections of about half the layers."""
    if len(shape) == 1 or shape[-1] % 32 or re.search(r"ffn_gate_inp|conv|\.bias", name):
        return "F32"
    if quantization != "Q4_K_M":
        return quantization
    has_more_bits = is_head
    if found := re.match(r"blk\.(\d+)\.(attn_v|ffn_down)", name):
        layer, eighth = int(found[1]), layers // 8
        has_more_bits = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    if shape[-1] % 256:
        return "Q8_0" if has_more_bits else "Q5_0"
    return "Q6_K" if has_more_bits else "Q4_K"


def _tensor(name: str, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """Scaled so that activations stay near unit variance."""
    if name.endswith("q_norm.weight"):  # Gemma 4 leaves it to this gain to scale the scores.
        return np.full(shape, shape[0] ** -0.5, np.float32)
    if len(shape) == 1:
        return np.full(shape, -1 if name.endswith("ssm_a") else 0 if name.endswith("bias") else 1, np.float32)
    picks = np.random.default_rng(zlib.crc32(name.encode())).integers(
        _DISTINCT_ROWS, size=math.prod(shape[:-1])
    )
    return _rows(kind, shape[-1])[picks].reshape(*shape[:-1], -1)


@cache
def _rows(kind: str, columns: int) -> np.ndarray:
    if kind not in ("F32", "F16"):
        return random_blocks(kind, _DISTINCT_ROWS, columns)
    values = np.random.default_rng(columns).standard_normal((_DISTINCT_ROWS, columns)) / columns**0.5
    return values.astype(np.float32 if kind == "F32" else np.float16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("quantization", choices=QUANTIZATIONS)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    write_gguf(SHAPES[args.model], args.output, args.quantization)


if __name__ == "__main__":
    main()
