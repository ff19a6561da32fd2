"""A decoder's graph, from a checkpoint or a `.pte` alike, extended to choose the next token on the GPU."""

from __future__ import annotations

from dataclasses import replace

from rushlight import ir
from rushlight.api.model import Model
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.sampling import SETTINGS
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.frontends.hf.decoder import build_decoder
from rushlight.ir.leaves import Input
from rushlight.ir.sampling import Choose
from rushlight.llm.ports import METHOD, In
from rushlight.plan.profile import Profile

# Longer chunks gain nothing on a GPU. A CPU takes seconds over a short one, and Ctrl-C waits for it.
_GPU_CHUNK = 2048
_SOFTWARE_CHUNK = 128


def checkpoint_decoder(
    checkpoint: Checkpoint, context: int, cache_dtype: DType, precision: DType, profile: Profile
) -> Model:
    """The profile decides how many tokens one call may take."""
    config = checkpoint.config
    widest = max(2 * config.hidden, config.width, (config.heads + 2 * config.kv_heads) * config.head_size)
    fitting = max(1, profile.binding_bytes // (4 * widest))
    chunk = min(context, fitting, _SOFTWARE_CHUNK if profile.software else _GPU_CHUNK)
    graph = build_decoder(checkpoint, context=context, chunk=chunk, cache_dtype=cache_dtype)
    return with_choices(Model({METHOD: graph}, precision))


def with_choices(model: Model) -> Model:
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
    return replace(model, graphs={METHOD: extended})


def _start(graph: ir.Graph) -> ir.Value | expr.Size:
    """The position, as the host reads it if it does, so that no kernel needs that input uploaded."""
    for symbol, source in graph.symbols.items():
        if source.input == In.POSITION and source.element == 0:
            return expr.symbol(symbol.name, *symbol.bounds)
    return ir.select(graph.inputs[In.POSITION], 0, 0)
