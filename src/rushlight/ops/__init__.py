"""Lowerings from ATen's and ExecuTorch's ops to the IR. Each file here is a family that registers its own."""

import importlib
import pkgutil

from rushlight.ops.registry import LOWERINGS, Lowering, require_lowerings

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
