"""A language model's graph, from a family or a `.pte` alike, ended with a sampler and compiled."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from rushlight import ir, nn
from rushlight.checkpoints.lora import Lora
from rushlight.checkpoints.tensors import Form, Tensors
from rushlight.core import expr
from rushlight.core.batch import BATCH_INPUTS, METHOD, SAMPLER_INPUTS, CacheLayout
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.ir.matmul import Linear
from rushlight.llm.runner import Decoder
from rushlight.llm.sampler import with_sampler
from rushlight.models import Family
from rushlight.plan.profile import Profile

# Longer chunks gain nothing on a GPU. A CPU takes seconds over a short one, and Ctrl-C waits for it.
_GPU_CHUNK = 2048
_SOFTWARE_CHUNK = 128
_DEFAULT_LANES = 8
# What the recurrent states of further lanes may take, unless `parallel` asks for them.
_SPARE_STATE_BYTES = 64 << 20
# Room for the scratch that sampling needs for a row, whatever the vocabulary.
_BYTES_A_LANE = 32 << 10


@dataclass(frozen=True)
class Checkpoint:
    """An architecture with its weights."""

    family: Family
    tensors: Tensors
    lora: Lora | None = None

    @property
    def longest_context(self) -> int:
        return self.family.max_position_embeddings

    def survey(self) -> dict[str, Form]:
        """The tensors that the model reads. It raises if they do not fit the architecture."""
        weights = nn.Weights(self.tensors, self.lora)
        self._trace(weights, CacheLayout(context=1, lanes=1, chunk=1), DType.F32)
        return weights.forms

    def compile(
        self, profile: Profile, lanes: int | None, *, context: int, cache_dtype: DType, precision: DType
    ) -> Decoder:
        from rushlight.api.model import Model  # The compiler, which a kept plan does without.

        def trace(lanes: int, chunk: int) -> tuple[ir.Graph, CacheLayout]:
            layout = CacheLayout(context, min(lanes, chunk), chunk)
            return self._trace(nn.Weights(self.tensors, self.lora), layout, cache_dtype)

        chunk = min(context, _SOFTWARE_CHUNK if profile.software else _GPU_CHUNK)
        graph, alone = trace(1, chunk)
        if (most := profile.binding_bytes // _bytes_a_token(graph, chunk)) < chunk:
            chunk = 1 << max(1, most).bit_length() - 1  # So that it is whole tiles.
        fitting = max(1, profile.binding_bytes // (_BYTES_A_LANE + 4 * max(context, self.family.vocab_size)))
        graph, layout = trace(lanes or min(_default_lanes(graph, alone), fitting), chunk)
        try:
            model = Model({METHOD: with_sampler(graph)}, precision, rounds_activations=True)
            plan, weights = model.compile(profile)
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


def _default_lanes(graph: ir.Graph, alone: CacheLayout) -> int:
    """From a trace with one lane. A lone user should pay little for the others."""
    if alone.rewind is not None:
        return 1
    states = (state for state in graph.updates if state.shape[0] == alone.snapshots)
    return min(_DEFAULT_LANES, 1 + _SPARE_STATE_BYTES // max(1, sum(4 * expr.upper(x.numel) for x in states)))


def _bytes_a_token(graph: ir.Graph, chunk: int) -> int:
    """A bound on what one buffer holds for each token. Products of one input may be merged into one."""
    sizes: Counter[Value] = Counter()
    for node in graph.nodes():
        value = node.outputs[0]
        if not node.op.inlines and not isinstance(value.numel, int):
            sizes[node.inputs[0] if isinstance(node.op, Linear) else value] += expr.upper(value.numel)
    return 4 * -(-max(sizes.values(), default=1) // chunk)
