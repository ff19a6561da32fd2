"""A language model with LoRA's factors beside its projections, and its loss on a batch of examples."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.lora import factor_names
from rushlight.core import expr
from rushlight.core.batch import BATCH_INPUTS, CacheLayout, Place, Segment
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import InputError, UnsupportedError
from rushlight.core.parts import Part, PartReader
from rushlight.frontends.objective import Objective
from rushlight.ir import Graph, Value
from rushlight.ir.attention import AppendHeads
from rushlight.ir.elementwise import Map
from rushlight.ir.gradients import After, cross_entropy
from rushlight.ir.graph import ancestors, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.matmul import Dequantize, Linear
from rushlight.ir.movement import Copy
from rushlight.ir.paged_attention import PagedAttention
from rushlight.llm.decoder import Checkpoint
from rushlight.passes.decompose import decompose
from rushlight.passes.split_weights import split_weights
from rushlight.plan.profile import Profile
from rushlight.tasks.finetune.gradients import gradients
from rushlight.tasks.finetune.records import IGNORED, Example
from rushlight.tasks.finetune.settings import Settings

# For a vocabulary of 128,000 that is about 500 rows, which give the head's backward pass enough tiles.
MOST_LOGITS = 1 << 26


class _WholeBatch(nn.Batch):
    def wanted(self, x: Value) -> Value:
        return x


class Adapted:
    """For batches of up to `tokens` tokens in up to `lanes` examples. The loss is a sum over tokens."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, profile: Profile, *, tokens: int, lanes: int
    ) -> None:
        self._settings, self._binding_bytes = settings, profile.binding_bytes
        self._layout = CacheLayout(context=tokens, lanes=lanes, chunk=tokens)
        most_rows = max(1, min(MOST_LOGITS, profile.binding_bytes // 4) // checkpoint.family.vocab_size)
        self._pieces = -(-tokens // most_rows)
        whole = ir.trace(partial(self._trace, checkpoint))
        [self._logits] = whole.outputs
        self._head = next(node for node in reversed(ancestors([self._logits])) if isinstance(node.op, Linear))
        body = self._with_factors(replace(whole, outputs=self._head.inputs[:1]))
        # As in generation, f16 keys and values let attention use tensor cores.
        body = _without_caches(body, DType.F16 if profile.half_matrices else DType.F32)
        body = split_weights(body, profile.binding_bytes)
        self.objective, self.evaluation = self._with_loss(body)

    def inputs(self, examples: Sequence[Example]) -> list[Array]:
        """The examples lie end to end, and each token's key takes the slot of that number."""
        pages, segments = np.zeros((self._layout.lanes, self._layout.context), np.int32), []
        places: list[Place] = []
        for lane, example in enumerate(examples):
            first, length = len(places), len(example.tokens)
            pages[lane, :length] = range(first, first + length)
            places += [Place(position, lane, first + position, lane) for position in range(length)]
            segments.append(Segment(first, length, lane, position=0, state_in=-1, state_out=0))
        batch = {
            "tokens": np.concatenate([example.tokens for example in examples]),
            "places": places,
            "segments": segments,
            "rows": [0],
            "pages": pages,
            "longest": [max(segment.length for segment in segments)],
        }
        labels = np.concatenate([example.labels for example in examples])
        rows = np.flatnonzero(labels != IGNORED)
        # The pieces are filled up with the last token, which never has a label.
        rows = np.pad(rows, (0, -len(rows) % self._pieces), constant_values=len(labels) - 1)
        by_piece = [x.reshape(self._pieces, -1) for x in (rows, labels[rows])]
        return [np.asarray(x, np.int32) for x in (*map(batch.get, BATCH_INPUTS), *by_piece)]

    def _trace(self, checkpoint: Checkpoint, trace: ir.Trace) -> Graph:
        """After a batch's usual inputs come the rows that have a label, and those labels, in equal pieces."""
        batch, weights = _WholeBatch(trace, self._layout, DType.F32), nn.Weights(checkpoint.tensors)
        labelled = expr.symbol("labelled", 1, -(-self._layout.chunk // self._pieces))
        for _ in range(2):
            trace.input((self._pieces, labelled), DType.I32)
        logits = checkpoint.family.logits(weights, batch)
        weights.require_all_used()
        return trace.finish([logits])

    def _with_factors(self, graph: Graph) -> Graph:
        """A checkpoint may hold several projections as one module, whose factors they then share."""
        parts = {node: part for node in graph.nodes() if (part := _weight_of(node.outputs[0]))}
        heights = {part.tensor: part.stop for part in sorted(parts.values(), key=lambda part: part.stop)}
        chosen = _chosen({tensor.removesuffix(".weight") for tensor in heights}, self._settings.targets)
        rank, replacements = self._settings.rank, {}
        for node, part in parts.items():
            if (module := part.tensor.removesuffix(".weight")) in chosen:
                x, (down_name, up_name) = node.inputs[0], factor_names(module)
                shape = rank, expr.upper(x.shape[1])
                down = ir.State(down_name, shape, DType.F32, partial(self._start, module, shape))()
                up = ir.State(up_name, (heights[part.tensor], rank), DType.F32)()
                low = ir.linear(x, down) * (self._settings.lora_alpha / rank)
                added = ir.linear(low, ir.narrow(up, 0, part.start, part.stop - part.start))
                replacements[node.outputs[0]] = node.op(*node.inputs) + added
        return substitute(graph, replacements)

    def _start(self, module: str, shape: tuple[int, int]) -> Array:
        """As PEFT draws the first factor. The second starts at zero."""
        generator = np.random.default_rng([self._settings.seed, zlib.crc32(module.encode())])
        return np.asarray(generator.uniform(-1, 1, shape) * shape[1] ** -0.5, np.float32)

    def _with_loss(self, body: Graph) -> tuple[Objective, Graph]:
        [hidden], (rows, labels) = body.outputs, body.inputs[-2:]
        loss = ordered_loss = ir.widen(0.0)
        dxs = []
        for piece in range(self._pieces):
            x = ir.take(hidden, ir.select(rows, 0, piece), checked=False)
            logits = self._logits_of(x)
            part, dy = cross_entropy(logits, ir.select(labels, 0, piece))
            dxs += gradients(logits, dy, [x])
            loss, ordered_loss = loss + part, After()(ordered_loss + part, dxs[-1])
        dhidden = ir.scatter(ir.full(hidden.shape, 0, DType.F32), (1, *hidden.shape), rows, ir.concat(dxs, 0))
        factors = tuple(node.outputs[0] for node in body.nodes() if isinstance(node.op, ir.State))
        found = gradients(hidden, dhidden, factors, recompute=self._settings.gradient_checkpointing)
        objective = Objective(replace(body, outputs=(ordered_loss, *found)), factors)
        return objective, replace(body, outputs=(loss,))

    def _logits_of(self, x: Value) -> Value:
        """The head's product, and any scaling or capping that follows it, on some rows."""
        weight = self._head.inputs[1]
        [product] = split_weights(Graph((), (ir.linear(x, weight),)), self._binding_bytes).outputs

        def on_rows(value: Value) -> Value:
            if value.node is self._head:
                return product
            if (number := as_number(value)) is not None:
                return ir.full(product.shape, number, value.dtype)
            if not isinstance(value.op, Map):
                raise UnsupportedError("this model cannot be fine-tuned, since its head has a bias")
            return value.op(*map(on_rows, value.inputs))

        return on_rows(self._logits)


def _weight_of(product: Value) -> Part | None:
    """The rows of the checkpoint that a projection multiplies by."""
    if not isinstance(product.op, Linear):
        return None
    weight = product.inputs[1]
    stored = weight.inputs[0].op if isinstance(weight.op, Dequantize) else weight.op
    return (
        stored.read.part if isinstance(stored, ir.Constant) and isinstance(stored.read, PartReader) else None
    )


def _chosen(modules: Collection[str], targets: Sequence[str]) -> set[str]:
    """As in PEFT, a target names the modules whose names end with it. With none, all are chosen."""
    chosen = set() if targets else set(modules)
    for target in targets:
        if not (named := {module for module in modules if f".{module}".endswith(f".{target}")}):
            known = ", ".join(sorted({module.rpartition(".")[2] for module in modules}))
            raise InputError(f"no projection is called {target!r}; this model has {known}")
        chosen |= named
    return chosen


def _without_caches(graph: Graph, dtype: DType) -> Graph:
    """Attention reads the batch's own keys and values, which would have been scattered into the caches."""
    graph = decompose(graph, lambda node: not isinstance(node.op, AppendHeads))
    segments, replacements = graph.inputs[BATCH_INPUTS.index("segments")], {}
    for node in graph.nodes():
        if isinstance(node.op, PagedAttention):
            q, keys, values, positions, lanes, pages, _, sinks = node.inputs
            k, v = (
                Copy()(ir.cast(ir.reshape(cache.inputs[2], (*q.shape[:2], *cache.shape[2:])), dtype))
                for cache in (keys, values)
            )
            replacements[node.outputs[0]] = node.op(q, k, v, positions, lanes, pages, segments, sinks)
    return substitute(graph, replacements)
