"""Attention, whole and as the exporter decomposes it."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rushlight.testing import Call, Case, Dim, booleans, randn, suite, values


def transformers_eager(q, k, v, keep):
    """With `repeat_kv`, and the lowest finite number for a mask."""
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    mask = torch.where(keep[:, None, None], 0.0, torch.finfo(torch.float32).min)
    return ((q @ k.transpose(2, 3) * 0.3 + mask).softmax(-1) @ v).transpose(1, 2)


def filled(q, k, v, hide):
    later = torch.ones(4, 4, dtype=torch.bool).triu(1)
    return [(q @ k.mT / 3).masked_fill(mask, -torch.inf).softmax(-1) @ v for mask in (hide, later)]


@suite()
def attention():
    batch, queries, keys = Dim("batch", max=2), Dim("queries", max=9), Dim("keys", min=1, max=70)
    q, k, v = randn(batch, 4, queries, 8), randn(batch, 2, keys, 8), randn(batch, 2, keys, 12)
    yield Case(
        "grouped",
        lambda q, k, v, bias: {
            "causal": sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2),
            "biased": sdpa(q, k, v, bias, scale=0.2, enable_gqa=True).transpose(1, 2),
        },
        [q, k, v, randn(4, 1, keys)],
        calls=[Call(dispatches=2), Call(batch=1, queries=1, keys=3), Call(queries=0), Call(keys=5)],
        via="compile",
    )
    yield Case(
        "leading_axes",
        lambda x, y: {
            "none": sdpa(x[0, 0, 0], y[0], y[1]),
            "broadcast": sdpa(x, y, y[:1]),
            "no_keys": sdpa(x, y[:1, :0], y[:1, :0]),
        },
        [randn(2, 3, 1, 5, 6), randn(2, 7, 6)],
        via="compile",
    )
    last_only = np.arange(65) == 64
    for via in ("vulkan", "compile"):
        yield Case(
            f"hidden_keys_{via}",
            lambda q, k, v, mask: sdpa(q, k, v, mask),
            [randn(1, 1, 2, 4), randn(1, 1, 65, 4), randn(1, 1, 65, 4), booleans(2, 65)],
            calls=[Call(dispatches=2), Call(None, None, None, np.stack([np.zeros(65, bool), last_only]))],
            via=via,
        )
    forty = np.full((1, 1, 2, 128), 40, np.float16)
    yield Case(
        "half_scores",
        lambda q, k, v: sdpa(q, k, v),
        [forty, forty, np.broadcast_to(values([[1.0], [3.0]], "float16"), forty.shape).copy()],
        via="compile",
    )
    spoiled = np.random.default_rng(0).standard_normal((1, 2, 4, 8), np.float32)
    spoiled[0, :, 3, 1] = np.inf, np.nan
    for via in ("vulkan", "compile"):
        yield Case(
            f"filled_keys_that_are_not_finite_{via}",
            filled,
            [randn(1, 2, 4, 8), spoiled, randn(1, 2, 4, 8), np.arange(4) == 3],
            calls=[Call(route="attention_prefill")],
            via=via,
        )
    yield Case(
        "written_out",
        transformers_eager,
        [randn(2, 4, 5, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8), booleans(2, 6)],
        # With every key masked, the scores vanish beside the mask and the values are averaged.
        calls=[Call(dispatches=2), Call(None, None, None, np.zeros((2, 6), bool))],
        golden_dtype="float32",
    )
