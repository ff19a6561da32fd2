"""Checkpoints in 8-bit floats, whose weights are read as the floats that they stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.shards import Shards
from rushlight.checkpoints.tensors import Shape
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError

_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# They are for rounding activations and the cache to 8 bits, which is not done here.
_OTHER_SCALES = re.compile(r".*[._](activation_scale|input_scale|input_scale_ub|k_scale|v_scale|kv_scale)")


def is_fp8(quantization: Mapping[str, Any]) -> bool:
    """Whether a `quantization_config` describes scaled 8-bit floats, and nothing more."""
    match quantization.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return True
        case "modelopt":
            return quantization.get("quant_algo") == "FP8"
        case "compressed-tensors":
            is_plain = not quantization.get("transform_config") and not quantization.get("sparsity_config")
            return is_plain and quantization.get("format") == "float-quantized"
    return False


def present_fp8(shards: Shards, config: Settings) -> None:
    text = Settings(config.section("text_config"), config.file)
    quantization = config.section("quantization_config") or text.section("quantization_config")
    if not is_fp8(quantization):
        return
    block = _block(Settings(quantization, f"{config.file}'s quantization_config"))
    for name in [name for name in shards.names if shards.stored(name).get_dtype() in _TYPES]:
        # Both are factors, whatever the name says.
        scales = next((x for x in (f"{name}_scale_inv", f"{name}_scale") if x in shards), f"{name}_scale_inv")
        shards.check(scales, shards.shape(scales) if scales in shards else ())
        shards.substitute(name, _Scaled(shards, name, shards.read(scales), block))
        shards.hide(scales)
    shards.hide(*filter(_OTHER_SCALES.fullmatch, shards.names))


def _block(quantization: Settings) -> Shape:
    """The rows and columns that share a scale, where that is neither all of them nor one."""
    block = quantization.get("weight_block_size")
    groups = Settings(quantization.section("config_groups"), quantization.file)
    for name in groups.unread:
        block = block or Settings(groups.section(name), groups.file).section("weights").get("block_structure")
    if block and not (isinstance(block, list) and [type(x) is int and x > 0 for x in block] == [True] * 2):
        raise FormatError(f"the block in {quantization.file} must be two sizes, not {block!r:.80}")
    return tuple(block or (1, 1))


class _Scaled:
    """It stands in for a tensor of floats, as safetensors gives one."""

    def __init__(self, shards: Shards, name: str, scales: Array, block: Shape) -> None:
        import ml_dtypes

        dtype = getattr(ml_dtypes, _TYPES[shards.stored(name).get_dtype()])
        self._values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        self._codes = codes = shards.mapped(name).reshape(shards.shape(name))
        self._scales = scales.reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))
        usual = ((1,) * codes.ndim + block)[2:]
        counts: Shape = self._scales.shape
        self._steps = [
            size if count == 1 else 1 if count == size else step
            for size, count, step in zip(codes.shape, counts, usual, strict=False)
        ]
        covered = tuple(-(-size // max(step, 1)) for size, step in zip(codes.shape, self._steps, strict=True))
        if counts != covered:
            raise FormatError(
                f"{name} has shape {list(codes.shape)}, which its scales of {list(scales.shape)} do not fit"
            )

    def get_shape(self) -> Shape:
        return self._codes.shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: EllipsisType | slice | tuple[slice, ...]) -> Array:
        given = () if index is ... else index if isinstance(index, tuple) else (index,)
        scales = self._scales
        for axis, (size, step) in enumerate(zip(self._codes.shape, self._steps, strict=True)):
            if scales.shape[axis] > 1:
                wanted = range(size)[given[axis]] if axis < len(given) else range(size)
                scales = scales.take(np.arange(wanted.start, wanted.stop, wanted.step) // step, axis)
        return np.asarray(self._values.take(self._codes[index]) * scales)
