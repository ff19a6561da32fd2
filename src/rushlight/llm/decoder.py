"""A language model's graph, from a family or a `.pte` alike, ended with a sampler and compiled."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from rushlight import ir, nn
from rushlight.checkpoints.lora import Lora
from rushlight.checkpoints.tensors import Form, Tensors
from rushlight.core import expr
from rushlight.core.batch import BATCH_INPUTS, METHOD, SAMPLER_INPUTS, CacheLayout, Settings
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.ir.graph import Source, substitute
from rushlight.ir.leaves import Input
from rushlight.ir.matmul import Linear
from rushlight.ir.sampling import Sample
from rushlight.llm.runner import Decoder
from rushlight.models import Family
from rushlight.plan.profile import Profile

# Longer chunks gain nothing on a GPU. A CPU takes seconds over a short one, and Ctrl-C waits for it.
_GPU_CHUNK = 2048
_SOFTWARE_CHUNK = 128
_DEFAULT_LANES = 8
# Room for the scratch that sampling needs for a row, whatever the vocabulary.
_BYTES_A_LANE = 32 << 10


@dataclass(frozen=True)
class Checkpoint:
    """An architecture with its weights."""

    family: Family
    tensors: Tensors
    lora: Lora | None = None

    def survey(self) -> dict[str, Form]:
        """The tensors that the model reads. It raises if they do not fit the architecture."""
        weights = nn.Weights(self.tensors, self.lora)
        self._trace(weights, CacheLayout(context=1, lanes=1, chunk=1), DType.F32)
        return weights.forms

    def compile(
        self, profile: Profile, lanes: int | None, *, context: int, cache_dtype: DType, precision: DType
    ) -> Decoder:
        """By default there are several lanes if they cost no more cache, and otherwise one."""
        from rushlight.api.model import Model  # The compiler, which a kept plan does without.

        def trace(lanes: int, chunk: int) -> tuple[ir.Graph, CacheLayout]:
            layout = CacheLayout(context, min(lanes, chunk), chunk)
            return self._trace(nn.Weights(self.tensors, self.lora), layout, cache_dtype)

        chunk = min(context, _SOFTWARE_CHUNK if profile.software else _GPU_CHUNK)
        graph, alone = trace(1, chunk)
        chunk = max(1, min(chunk, profile.binding_bytes // _bytes_a_token(graph, chunk)))
        if lanes is None and (alone.rewind is not None or alone.snapshots):
            lanes = 1
        fitting = max(1, profile.binding_bytes // (_BYTES_A_LANE + 4 * max(context, self.family.vocab_size)))
        graph, layout = trace(lanes or min(_DEFAULT_LANES, fitting), chunk)
        try:
            plan, weights = Model({METHOD: with_sampler(graph)}, precision).compile(profile)
        except UnsupportedError as error:
            reason = str(error).partition("; lower the inputs' bounds")[0]
            raise UnsupportedError(
                f"it does not fit this device with a context of {context}: {reason}; "
                "lower `context` (--context) or `parallel`, or use a larger device"
            ) from error
        return Decoder(plan, weights, layout, (*BATCH_INPUTS, *SAMPLER_INPUTS))

    def _trace(
        self, weights: nn.Weights, layout: CacheLayout, cache_dtype: DType
    ) -> tuple[ir.Graph, CacheLayout]:
        def build(trace: ir.Trace) -> ir.Graph:
            nonlocal layout
            batch = nn.Batch(trace, layout, cache_dtype)
            logits = self.family.logits(weights, batch)
            layout = batch.layout
            return trace.finish([logits], batch.updates)

        graph = ir.trace(build)
        weights.require_all_used()
        return graph, layout


def _bytes_a_token(graph: ir.Graph, chunk: int) -> int:
    """The most that one buffer holds for each token. Products of one input may be merged into one."""
    sizes: Counter[Value] = Counter()
    for node in graph.nodes():
        value = node.outputs[0]
        if not node.op.inlines and not isinstance(value.numel, int):
            sizes[node.inputs[0] if isinstance(node.op, Linear) else value] += expr.upper(value.numel)
    return 4 * -(-max(sizes.values(), default=1) // chunk)


def with_sampler(graph: ir.Graph) -> ir.Graph:
    """Adds `SAMPLER_INPUTS` to a graph whose first input is tokens and whose output is `[R, V]`."""
    [logits], first = graph.outputs, len(graph.inputs)
    (rows, vocabulary), lanes = logits.shape, expr.upper(logits.shape[0])
    shapes = {
        "previous": (lanes,),
        "settings": (rows, len(Settings._fields)),
        "lanes": (rows,),
        "history": (lanes, vocabulary),
        "draws": (1,),
    }
    previous, settings, row_lanes, history, _ = added = [
        Input(first + position, shapes[name], DType.F32 if name == "settings" else DType.I32)()
        for position, name in enumerate(SAMPLER_INPUTS)
    ]
    draws = expr.symbol("draws", 0, 1)
    symbols = {
        **graph.symbols,
        **dict.fromkeys(expr.symbols(draws), Source(first + SAMPLER_INPUTS.index("draws"), element=0)),
    }

    def setting(name: str) -> Value:
        return ir.narrow(settings, 1, Settings._fields.index(name), 1)

    starts = ir.unsqueeze(row_lanes, 1) * vocabulary
    counts = ir.reshape(history, [-1])
    penalty = setting("repetition_penalty")
    is_repeat = ir.take(counts, starts + ir.iota(vocabulary), checked=False) > 0
    tokens = Sample(draws)(
        ir.where(is_repeat, ir.where(logits < 0, logits * penalty, logits / penalty), logits), settings
    )
    places = ir.reshape(starts, [rows]) + ir.apply("maximum", ir.cast(tokens, DType.I32), 0)
    counted = ir.scatter(history, (1, counts.numel, 1), places, ir.take(counts, places, checked=False) + 2)

    # The new input must differ from the old, or `substitute` would replace it within its own replacement.
    stand_in = graph.inputs[0]
    given = Input(-1, stand_in.shape, stand_in.dtype)()
    row = ir.apply("maximum", -1 - ir.cast(given, DType.I32), 0)
    sampled = ir.apply("maximum", ir.take(previous, row, checked=False), 0)
    inputs = (given, *graph.inputs[1:], *added)
    extended = replace(graph, inputs=inputs, outputs=(logits, tokens, counted), symbols=symbols, literals={})
    return substitute(extended, {stand_in: ir.where(given < 0, ir.cast(sampled, given.dtype), given)})
