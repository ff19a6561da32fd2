"""The methods that are compiled together as one program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import Error, InputError
from rushlight.frontends.export.ceilings import Place, require_bounds, unbounded_axes
from rushlight.frontends.export.prepare import Prepared
from rushlight.frontends.export.sharing import shared_tensors


class Methods:
    """The arguments are `compile`'s: those of one method, or a dict of each by the methods' names."""

    def __init__(self, modules: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        if isinstance(modules, Mapping):
            self._prepared = _prepare_each(modules, args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
            written = {name: prepared.written for name, prepared in self._prepared.items()}
            self._sharing = shared_tensors({n: p.functional for n, p in self._prepared.items()}, written)
        else:
            self._prepared, self._sharing = {"forward": Prepared(modules, args, kwargs, dynamic_shapes)}, {}
        self.signatures = {name: prepared.signature for name, prepared in self._prepared.items()}
        self.unbounded = {name: unbounded_axes(p.functional) for name, p in self._prepared.items()}

    def require_bounds(self) -> None:
        for prepared in self._prepared.values():
            require_bounds(prepared.functional)

    def trace(self, cache_dtype: DType, ceilings: Mapping[str, Mapping[Place, int]]) -> dict[str, ir.Graph]:
        graphs = {
            name: prepared.trace(cache_dtype, (), ceilings[name], self._sharing.get(name))
            for name, prepared in self._prepared.items()
        }
        ops = (node.op for graph in graphs.values() for node in graph.nodes())
        states = {op for op in ops if isinstance(op, ir.State)}
        # One name has two types where one method has a KV cache and another a plain buffer.
        if cache_dtype is not DType.F32 and len(states) > len({state.name for state in states}):
            return self.trace(DType.F32, ceilings)
        return graphs


def _prepare_each(modules: Mapping[Any, Any], **options: Any) -> dict[str, Prepared]:
    if not modules or not all(isinstance(name, str) and name.isidentifier() for name in modules):
        raise InputError(f'methods need names such as "encode" and "decode", not {list(modules)!r:.80}')
    for option, given in options.items():
        if given is not None and not (isinstance(given, Mapping) and given.keys() <= modules.keys()):
            raise InputError(
                f"{option} must be a dict by the methods' names, which are: {', '.join(modules)}"
            )
    prepared = {}
    for name, module in modules.items():
        own = {option: (given or {}).get(name) for option, given in options.items()}
        try:
            prepared[name] = Prepared(module, **own)
        except Error as error:
            raise type(error)(f"the method {name}: {error}") from error
    return prepared
