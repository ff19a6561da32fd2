"""A decoder's graph, from a checkpoint or a `.pte` alike, extended to choose the next token on the GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

from rushlight import ir
from rushlight.api.model import Model
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.frontends.hf.decoder import build_decoder
from rushlight.ir.leaves import Input
from rushlight.ir.sampling import SETTINGS, Choose
from rushlight.plan.profile import Profile

METHOD = "forward"

_DEFAULT_CONTEXT = 4096
# Longer chunks gain nothing on a GPU. A CPU takes seconds over a short one, and Ctrl-C waits for it.
_GPU_CHUNK = 2048
_SOFTWARE_CHUNK = 128


class In(IntEnum):
    """The method's inputs."""

    TOKENS = 0
    """int64 `[1, S]`."""
    POSITION = 1
    """int64 `[1]`: where the first token goes in the cache."""
    SETTINGS = 2
    """f32: `ir.sampling.SETTINGS`."""
    SEEN = 3
    """bool `[V]`: the tokens that the penalty applies to."""


class Out(IntEnum):
    """The method's outputs. A call computes only those that it asks for."""

    LOGITS = 0
    """f32 `[V]`, before the penalty."""
    GREEDY = 1
    """`[1, 1]`: the likeliest token, or -1 if the logits are not numbers."""
    SEEN_WITH_GREEDY = 2
    SAMPLED = 3
    SEEN_WITH_SAMPLED = 4


@dataclass(frozen=True)
class Decoder:
    model: Model
    context: int
    chunk: int
    """The most tokens that one call takes."""
    vocabulary: int


def checkpoint_decoder(
    checkpoint: Checkpoint, context: int | None, cache_dtype: DType, precision: DType, profile: Profile
) -> Decoder:
    config = checkpoint.config
    context = context or min(_DEFAULT_CONTEXT, config.trained_context)
    widest = max(2 * config.hidden, config.width, (config.heads + 2 * config.kv_heads) * config.head_size)
    fitting = max(1, profile.binding_bytes // (4 * widest))
    chunk = min(context, fitting, _SOFTWARE_CHUNK if profile.software else _GPU_CHUNK)
    graph = build_decoder(config, checkpoint.tensors, context=context, chunk=chunk, cache_dtype=cache_dtype)
    return with_choices(Model({METHOD: graph}, precision), context)


def with_choices(model: Model, context: int) -> Decoder:
    """The model takes tokens and a position, and gives the logits of the last token or of all."""
    graph = model.graphs[METHOD]
    rows = ir.as_rows(ir.cast(graph.outputs[0], DType.F32))
    logits = ir.select(rows, 0, rows.shape[0] - 1)
    vocabulary = expr.upper(logits.shape[0])
    settings = Input(In.SETTINGS.value, (len(SETTINGS),), DType.F32)()
    seen = Input(In.SEEN.value, (vocabulary,), DType.BOOL)()
    counter = ir.cast(_start(graph) + graph.inputs[In.TOKENS].shape[1], DType.I32)
    outputs = [logits]
    for draws in (False, True):
        token = Choose(draws)(logits, seen, settings, counter)
        outputs += [ir.reshape(token, (1, 1)), seen | ir.apply("eq", ir.iota(vocabulary), token)]
    extended = replace(graph, inputs=(*graph.inputs, settings, seen), outputs=tuple(outputs), literals={})
    chunk = min(context, expr.upper(graph.inputs[In.TOKENS].shape[1]))
    return Decoder(replace(model, graphs={METHOD: extended}), context, chunk, vocabulary)


def _start(graph: ir.Graph) -> ir.Value | expr.Size:
    """The position, as the host reads it if it does, so that no kernel needs that input uploaded."""
    for symbol, source in graph.symbols.items():
        if source.input == In.POSITION and source.element == 0:
            return expr.symbol(symbol.name, *symbol.bounds)
    return ir.select(graph.inputs[In.POSITION], 0, 0)
