"""A `.pte` from ExecuTorch's LLM exporter as a decoder, and what it says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rushlight import ir
from rushlight.api.model import Model
from rushlight.core import expr
from rushlight.core.batch import METHOD, SAMPLER_INPUTS, SCALAR_INPUTS, CacheLayout
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir.reference import evaluate
from rushlight.llm.defaults import token_ids
from rushlight.llm.runner import Decoder
from rushlight.llm.sampler import with_sampler
from rushlight.plan.profile import Profile

Graphs = Mapping[str, ir.Graph]


def exported_decoder(model: Model, context: int, profile: Profile, lanes: int | None) -> Decoder:
    """The model has one cache, and so one lane however many are asked for."""
    graph = model.graphs[METHOD]
    rows = ir.as_rows(ir.cast(graph.outputs[0], DType.F32))  # Of the last token, or of all.
    graph = with_sampler(replace(graph, outputs=(ir.narrow(rows, 0, rows.shape[0] - 1, 1),)))
    layout = CacheLayout(context, 1, min(context, _largest(graph.inputs[0])[1]), rewind=context)
    plan, weights = replace(model, graphs={METHOD: graph}).compile(profile)
    return Decoder(plan, weights, layout, (*SCALAR_INPUTS, *SAMPLER_INPUTS))


def exported_context(graphs: Graphs) -> int:
    """How many positions the smallest cache holds: past that, a ring would forget what a rewind needs."""
    caches = _cache_shapes(graphs.get(METHOD))
    # The exporter's own attention op keeps positions on axis 1, and a plain cache has its heads there.
    declared = _metadata(graphs, "get_max_context_len")
    axis = next((axis for axis in (1, 2) if any(shape[axis] in declared for shape in caches)), 1)
    return min(shape[axis] for shape in caches)


def exported_stop_ids(graphs: Graphs) -> frozenset[int]:
    return frozenset().union(*(token_ids(_metadata(graphs, m), m) for m in ("get_eos_ids", "get_eos_id")))


def _cache_shapes(graph: ir.Graph | None) -> list[tuple[int, ...]]:
    if graph is not None and len(graph.inputs) == 2 and [x.dtype.is_float for x in graph.outputs] == [True]:
        tokens, position = (_largest(x) if x.dtype.is_integer else () for x in graph.inputs)
        caches = [_largest(cache) for cache in graph.updates if cache.rank == 4]
        if caches and tokens[:-1] == position == (1,):
            _refuse_recurrence(graph)
            return caches
    raise UnsupportedError(
        "it is not a language model with a KV cache, from tokens [1, S] and a position [1] to logits; "
        "export it with ExecuTorch's LLM exporter and use_kv_cache, or run it with rushlight.load"
    )


def _refuse_recurrence(graph: ir.Graph) -> None:
    if any(state.dtype.is_float and state.rank != 4 for state in graph.updates):
        raise UnsupportedError(
            "it keeps a recurrent state beside its KV cache, which cannot be taken back to an earlier token; "
            "run it with rushlight.load, and reset() it between texts"
        )


def _largest(value: ir.Value) -> tuple[int, ...]:
    return tuple(map(expr.upper, value.shape))


def _metadata(graphs: Graphs, method: str) -> list[Any]:
    """The values that a constant method gives, flattened. There are none if it is absent."""
    if (graph := graphs.get(method)) is None:
        return []
    tensors = [array.reshape(-1).tolist() for array in evaluate(graph.outputs, {}, expr.upper)]
    parts = [*graph.literals.values(), *tensors]
    return [value for part in parts for value in (part if isinstance(part, list | tuple) else [part])]
