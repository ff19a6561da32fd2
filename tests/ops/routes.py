"""One program of each kind that switches between all of its routes as its input grows and shrinks."""

import torch
from torch import nn

from rushlight.testing import Call, Case, Dim, randn, suite, values
from tests.ops.llama import Cached
from tests.ops.quantized import Holding, codes, with_torchao

ROUTES = {1930: "gemm_128x128", 1: "gemv", 500: "gemm_64x64", 3: "few_rows", 70: "gemm_32x32"}


class Wide(nn.Module):
    """Large tiles need millions of results. The means see them all, and keep the golden small."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x)
        return y.mean(0), (y * y).mean(1), y[0], y[:, -1]


class Rotated(Cached):
    def forward(self, position, q, k, v, cos, sin):
        return super().forward(position, *torch.ops.et_vk.apply_rotary_emb(q, k, cos, sin), v)


@suite(golden_dtype="float32")
def routes():
    import executorch.backends.vulkan.custom_ops_lib
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    layers = {
        "f32": (nn.Linear(32, 1028), {}),
        "int4": (nn.Linear(32, 1028), {"prepare": with_torchao}),
        "int8": (
            Holding(torch._weight_int8pack_mm, codes(1028, 32), torch.rand(1028) / 256),
            {"via": "compile"},
        ),
    }
    for storage, (layer, options) in layers.items():
        calls = [
            Call(
                rows=rows,
                route=f"{storage}_{route}",
                software_route=f"{storage}_{'gemm' if rows > 1 else 'gemv'}",
            )
            for rows, route in ROUTES.items()
        ]
        yield Case(storage, Wide(layer), [randn(Dim("rows", max=max(ROUTES)), 32)], calls=calls, **options)

    tokens = Dim("tokens", min=1, max=7)
    appends = {"route": "append_heads", "software_route": "append_heads"}
    yield Case(
        "append_heads",
        Rotated(one_op=True),
        [values([0]), *(randn(1, tokens, heads, 8) for heads in (4, 2, 2)), *[randn(tokens, 4)] * 2],
        calls=[Call(**appends), Call(values([7]), tokens=1, **appends)],
        load_options={"kv_cache": "f32"},
        via="compile",  # A .pte does not say that the count of heads is static.
    )
