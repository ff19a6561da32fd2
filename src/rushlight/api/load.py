"""`rushlight.load`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeGuard

from rushlight.api.device import Device, gpu_of
from rushlight.api.model import Model, weight_type
from rushlight.api.other_models import is_checkpoint, remedy_for
from rushlight.api.program import Program
from rushlight.core.dtypes import float_type
from rushlight.core.errors import FormatError, InputError
from rushlight.core.time_limit import seconds_for, seconds_left, time_limit
from rushlight.formats.files import File, size_of
from rushlight.frontends.pte import load_pte
from rushlight.plan.bundle import Bundle
from rushlight.runtime.executor import Executable


def load(
    source: File,
    *,
    data: File | Sequence[File] | None = None,
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
    weights: str | None = None,
) -> Program:
    """Load an ExecuTorch program or a bundle onto a GPU.

    Args:
        source: the path or the bytes of a `.pte`, or the folder of a bundle.
        data: the `.ptd` files that hold its external weights. No others are read.
        device: by default, one shared device on the best adapter.
        kv_cache: "f16" or "f32", for an LLM's keys and values.
        precision: "f16" rounds the operands of matrix products and convolutions to f16.
        weights: "f16", "int8" or "int4", to store float weights in. By default they stay as they are.
    """
    if not is_bundle(source):
        model = read_model(source, data, kv_cache, precision, weights)
        return Program(model.load(gpu_of(device)), model)
    if data or (kv_cache, precision, weights) != ("f16", "f32", None):
        raise InputError(
            "a bundle is compiled already; give data, kv_cache, precision and weights when you make it"
        )
    bundle, gpu = Bundle(Path(source)), gpu_of(device)
    return Program(Executable(gpu, *bundle.best_plan(gpu.profile)), None)


def is_bundle(source: File) -> TypeGuard[str | os.PathLike[str]]:
    """Any folder but a checkpoint. `Bundle` says what is wrong with one that holds something else."""
    if not isinstance(source, str | os.PathLike):
        return False
    return os.path.isdir(source) and not is_checkpoint(Path(source))  # noqa: PTH112 (it never raises)


def read_model(
    source: File,
    data: File | Sequence[File] | None,
    kv_cache: str,
    precision: str,
    weights: str | None = None,
) -> Model:
    """A `.pte`, read without a device."""
    files = [data] if isinstance(data, str | os.PathLike | bytes | bytearray | memoryview) else data or []
    if not isinstance(files, Iterable):
        raise InputError(f"data must be a .ptd file or a list of them, not {data!r}")
    files = list(files)
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    stored = weight_type(weights)
    with time_limit(seconds_for(max(map(size_of, [source, *files])))):
        try:
            graphs = load_pte(source, files, cache_dtype)
        except FormatError as error:
            if isinstance(source, str | os.PathLike) and (remedy := remedy_for(Path(source))):
                raise FormatError(f"cannot load {source}: it is not a .pte or a bundle; {remedy}") from error
            raise
        return Model(graphs, activations, planning_seconds=seconds_left(), weights=stored)
