"""`rushlight.export_pte`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rushlight.api.export_support import require_package


def export_pte(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> bytes:
    """Export a model as a stock ExecuTorch program, delegated to the Vulkan backend.

    Its method `forward` takes the arguments flattened, in the order of the examples, and returns the results
    flattened, after any inputs that the module changes. Mutable buffers keep their starting values.
    `load` refuses the calls that `compile`'s program would.

    Args:
        module: an `nn.Module`, or an `ExportedProgram`, which needs no examples.
        args: example positional arguments.
        kwargs: example keyword arguments.
        dynamic_shapes: as for `torch.export.export`. Each `Dim` needs a `max`.
    """
    require_package("executorch", "export_pte")
    from rushlight.frontends.export import Prepared, ceilings, to_pte

    prepared = Prepared(module, args, kwargs, dynamic_shapes)
    ceilings.require_bounds(prepared.captured)
    return to_pte.checked_pte(prepared)
