"""`rushlight.verify`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rushlight.api.device import Device, gpu_of
from rushlight.api.export_support import require_package
from rushlight.api.model import Model, weight_type
from rushlight.api.program import Program
from rushlight.core.accuracy import relative_error
from rushlight.core.dtypes import float_type
from rushlight.core.errors import InputError


@dataclass(frozen=True)
class Report:
    """How a compiled model compares with eager PyTorch. It is true if they agree."""

    ok: bool
    error: float
    """The worst output's largest error, as a share of its largest value."""
    op: str | None = None
    """The first op that diverges, such as `aten.softmax.int`."""
    detail: str = ""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from"
        return f"It {verdict} eager PyTorch, with an error of {self.error:.1e}. {self.detail}".rstrip()


def verify(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
    weights: str | None = None,
    tolerance: float = 1e-3,
) -> Report:
    """Run a model on a GPU and in eager PyTorch. If they differ, find the first op that does.

    The arguments are `compile`'s, and the examples are the inputs that it is run on.

    Args:
        tolerance: the error allowed in each tensor, as a share of its largest value.
    """
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    stored = weight_type(weights)
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a number that is not negative, not {tolerance!r}")
    require_package("torch", "verify")
    from rushlight.frontends import export
    from rushlight.frontends.export import eager

    if args is None and kwargs is None:
        args, kwargs = getattr(module, "example_inputs", None) or (None, None)
    args, kwargs = export.example_inputs(args, kwargs)
    prepared = export.Prepared(module, args, kwargs, dynamic_shapes)
    inputs = export.as_arrays(prepared.signature.flatten(args, kwargs))

    def run(probes: Sequence[Any]) -> list[Any]:
        model = Model({"forward": prepared.trace(cache_dtype, probes)}, activations, weights=stored)
        with Program(model.load(gpu_of(device)), model) as loaded:
            return loaded.load_method("forward").execute(inputs)

    error = max(map(relative_error, run(()), prepared.eager.run((args, kwargs))), default=0.0)
    if error <= tolerance:
        return Report(True, error)
    expected = eager.intermediates(prepared.functional, (args, kwargs))
    for (node, wanted), got in zip(expected.items(), run(list(expected)), strict=False):
        if (drift := relative_error(got, wanted)) > tolerance:
            op, place = eager.describe(node)
            return Report(False, error, op, f"The first op to diverge is {op} ({place}), by {drift:.1e}.")
    detail = (
        "Every op agrees when it is kept apart, so the fault is in a fusion or in what torch.export traced."
    )
    return Report(False, error, None, detail)
