"""`rushlight.load`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rushlight.api.device import Device, gpu_of
from rushlight.api.model import Model, float_type
from rushlight.api.program import Program
from rushlight.formats.files import File
from rushlight.frontends.pte import load_pte


def load(
    source: File,
    *,
    data: File | Sequence[File] | None = None,
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
) -> Program:
    """Load an ExecuTorch program onto a GPU.

    Args:
        source: the path or the bytes of a `.pte`.
        data: the `.ptd` files that hold its external weights. No others are read.
        device: by default, one shared device on the best adapter.
        kv_cache: "f16" or "f32", for an LLM's keys and values.
        precision: "f16" rounds the operands of matrix products and convolutions to f16.
    """
    files = [data] if isinstance(data, str | os.PathLike | bytes | bytearray | memoryview) else data or []
    model = Model(
        load_pte(source, files, float_type("kv_cache", kv_cache)), float_type("precision", precision)
    )
    return Program(model.load(gpu_of(device)), model)
