"""ExecuTorch programs. A method's delegates and the ops around them become one graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError
from rushlight.formats.files import File, blaming, contents
from rushlight.formats.ptd import read_ptd
from rushlight.formats.pte import read_pte
from rushlight.frontends.pte.methods import op_names, trace_method
from rushlight.frontends.recorded_guards import with_recorded_guards
from rushlight.ops import require_lowerings


def load_pte(file: File, data: Sequence[File], cache_dtype: DType) -> dict[str, ir.Graph]:
    external: dict[str, memoryview] = {}
    for weights in data:
        with blaming(weights):
            for name, content in read_ptd(contents(weights)).items():
                if name in external and external[name] != content:
                    raise FormatError(f"an earlier .ptd has other values for {name[:60]!r}; pass only one")
                external[name] = content
    with blaming(file):
        methods = read_pte(contents(file), external)
        require_lowerings(name for method in methods for name in op_names(method))
        graphs = {method.name: ir.trace(partial(trace_method, method, cache_dtype)) for method in methods}
        return with_recorded_guards(graphs)
