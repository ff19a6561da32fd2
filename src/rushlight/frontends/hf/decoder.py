"""The decoder, written plainly. The passes fuse it, as they do a `.pte`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.frontends.hf.config import EMBEDDING, HEAD, Config
from rushlight.frontends.hf.weights import GROUP, Part, parts_of
from rushlight.ir import Value


def lazy_tensors(checkpoint: Checkpoint) -> dict[str, Value]:
    """Each tensor as a value whose parts are read when they are uploaded."""

    def value(parts: list[Part]) -> Value:
        first, *scales = (ir.Constant(p.key, p.shape, p.dtype, partial(checkpoint.read, p))() for p in parts)
        return ir.dequantize(first, scales[0], GROUP) if scales else first

    shapes = checkpoint.config.tensors()
    return {name: value(parts_of(name, shape, checkpoint.dtype)) for name, shape in shapes.items()}


def build_decoder(checkpoint: Checkpoint, *, context: int, chunk: int, cache_dtype: DType) -> ir.Graph:
    """From up to `chunk` tokens `[1, S]` and their position `[1]`, to the last logits `[1, V]`."""
    config, tensors = checkpoint.config, lazy_tensors(checkpoint)

    def build(trace: ir.Trace) -> ir.Graph:
        tokens = trace.input((1, expr.symbol("tokens", 1, chunk) if chunk > 1 else 1), DType.I64)
        start = ir.host_element(trace.input((1,), DType.I64), 0)
        decoder = _Decoder(config, tensors, context, cache_dtype, start, tokens.shape[1])
        return trace.finish([decoder.logits(tokens)], decoder.caches)

    return ir.trace(build)


class _Decoder:
    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Value],
        context: int,
        cache_dtype: DType,
        start: Size,
        length: Size,
    ) -> None:
        self.config = config
        self.tensors = tensors
        self.context = context
        self.cache_dtype = cache_dtype
        self.start = start
        self.length = length
        self.waves = [self.wave(np.cos), self.wave(np.sin)]
        self.caches: dict[Value, Value] = {}

    def logits(self, tokens: Value) -> Value:
        x = ir.cast(ir.take(self.tensors[EMBEDDING], tokens), DType.F32)
        for number, window in enumerate(self.config.windows):
            layer = f"model.layers.{number}"
            x = x + self.attention(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x), window)
            x = x + self.mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        last = self.norm("model.norm", ir.select(x, 1, self.length - 1))
        return ir.linear(last, self.tensors[EMBEDDING if self.config.tied else HEAD])

    def attention(self, name: str, x: Value, window: int | None) -> Value:
        config = self.config
        q, k, v = (
            ir.reshape(self.linear(f"{name}.{part}_proj", x), (1, self.length, heads, config.head_size))
            for part, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads))
        )
        if config.head_norms:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k = (ir.rope(heads, *self.waves, interleaved=False) for heads in (q, k))
        shape = (1, self.context, config.kv_heads, config.head_size)
        keys, values = (ir.State(f"{name}.{part}", shape, self.cache_dtype)() for part in ("keys", "values"))
        mixed, self.caches[keys], self.caches[values] = ir.cached_attention(q, k, v, keys, values, self.start)
        if window is not None and window < self.context:
            mixed = self.sliding_attention(q, self.caches[keys], self.caches[values], window)
        return self.linear(
            f"{name}.o_proj", ir.reshape(mixed, (1, self.length, config.heads * config.head_size))
        )

    def sliding_attention(self, q: Value, keys: Value, values: Value, window: int) -> Value:
        keys, values = (ir.positions(cache, 1, 0, self.start + self.length) for cache in (keys, values))
        ages = ir.unsqueeze(ir.iota(self.length), 1) + self.start - ir.iota(keys.shape[1])
        return ir.attention(q, keys, values, ages < window, causal_offset=self.start)

    def mlp(self, name: str, x: Value) -> Value:
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", ir.silu(gate) * up)

    def linear(self, name: str, x: Value) -> Value:
        product, bias = ir.linear(x, self.tensors[f"{name}.weight"]), self.tensors.get(f"{name}.bias")
        return product if bias is None else product + bias

    def norm(self, name: str, x: Value) -> Value:
        return ir.norm(x, self.tensors[f"{name}.weight"], self.config.norm_eps)

    def wave(self, function: np.ufunc) -> Value:
        read = partial(self.config.rotary.table, function, self.context)
        shape = (self.context, self.config.head_size // 2)
        table = ir.Constant(f"rotary {function.__name__}", shape, DType.F32, read)()
        return ir.per_channel(ir.positions(table, 0, self.start, self.length), interleaved=False)
