"""The custom ops of ExecuTorch's LLM exporter and Vulkan back end, against their own eager versions."""

import torch
from torch import nn

from rushlight.testing import Call, Case, Dim, integers, randn, suite, uniform, values

et_vk, llama = torch.ops.et_vk, torch.ops.llama
CONTEXT = 12


class Cached(nn.Module):
    """Attention over a cache, written in one op or in three, and causal or else under the given mask."""

    def __init__(self, *, one_op=False):
        super().__init__()
        self.one_op = one_op
        self.register_buffer("keys", torch.zeros(1, CONTEXT, 2, 8))
        self.register_buffer("values", torch.zeros(1, CONTEXT, 2, 8))

    def forward(self, position, q, k, v, mask=None):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start < CONTEXT)
        if self.one_op:
            return llama.sdpa_with_kv_cache(q, k, v, self.keys, self.values, start, 1, None, 0.0, True, 0.2)
        llama.update_cache(k, self.keys, start)
        llama.update_cache(v, self.values, start)
        return llama.custom_sdpa(q, self.keys, self.values, start, mask, 0.0, mask is None)


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 5, 2, 4))

    def forward(self, update, indices):
        llama.update_cache_with_indices(update, self.cache, 0, indices)
        return self.cache + 1


def quantized_attention(mask, *parts):
    """`parts` are the codes of q, k and v, then the zero points and scales of each."""
    swapped = [part.transpose(1, 2).contiguous() for part in parts]
    attend = llama.custom_quantized_sdpa
    return {
        "causal": attend(*parts[:3], 2, None, 0.0, True, None, *parts[3:]),
        "masked": attend(*parts[:3], 0, mask, 0.0, False, 0.3, *parts[3:]),
        "heads_first": attend(*swapped[:3], 2, None, 0.0, True, None, *swapped[3:], True),
    }


@suite(golden_dtype="float32")
def other_caches():
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    yield Case(
        "ring",
        Ring(),
        [randn(2, 2, 2, 4), values([[0, 1], [3, 2]])],
        calls=[
            Call(),
            Call(None, values([[4, 0], [3, 4]])),
            Call(None, values([[5, 0], [0, 1]]), error="range"),
        ],
        via="portable",
    )
    rows = [(1, 3, 4), (1, 6, 2), (1, 6, 2)]
    codes = [integers(*row, 8, low=-128, high=128, dtype="int8") for row in rows]
    steps = [
        part
        for row in rows
        for part in (integers(*row, 1, low=-9, high=9, dtype="int8"), uniform(*row, 1, low=0.005, high=0.02))
    ]
    yield Case("quantized", quantized_attention, [randn(3, 6), *codes, *steps], via="portable")


@suite(golden_dtype="float32")
def cached_attention():
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    tokens = Dim("tokens", min=1, max=7)
    inputs = [values([0]), *(randn(1, tokens, heads, 8) for heads in (4, 2, 2))]
    calls = [
        Call(),
        Call(values([7]), tokens=1),
        Call(values([8]), tokens=5, error="the cache is full|assertion"),
        Call(values([8]), tokens=4),
        Call(values([2]), tokens=2),
    ]
    options = {"calls": calls, "load_options": {"kv_cache": "f32"}}
    yield Case("delegated", Cached(), inputs, **options)
    yield Case("outside", Cached(one_op=True), inputs, via="portable", **options)
    yield Case("masked", Cached(), [*inputs, randn(tokens, CONTEXT)], via="portable", **options)


@suite(golden_dtype="float32")
def vulkan_ops():
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    yield Case(
        "rotary",
        lambda q, k, cos, sin: {
            "pairs": et_vk.apply_rotary_emb(q, k, cos[:3, :4], sin[:3, :4]),
            "halves_of_a_part": et_vk.apply_rotary_emb_hf(q, k, cos, sin, 2),
            "one_table": et_vk.apply_rotary_emb_interleaved(q[:, :, 0], k[0]),
        },
        [randn(2, 3, 2, 8), randn(2, 3, 1, 8), randn(5, 6), randn(5, 6)],
    )
    yield Case(
        "rotary_heads_first",
        lambda q, k, cos, sin: et_vk.apply_rotary_emb_hf(q, k, cos, sin, 0),
        [randn(2, 4, 3, 8), randn(2, 2, 3, 8), randn(2, 3, 8), randn(2, 3, 8)],
    )
    yield Case(
        "others",
        lambda x, mask: {
            "sdpa": et_vk.sdpa(x, x, x, mask, 0.5),
            "grid_priors": et_vk.grid_priors(x, 8, 0.5),
        },
        [randn(1, 2, 5, 4), randn(5, 5)],
    )
