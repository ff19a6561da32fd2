"""Quantised models, through the stock quantisers wherever one leads to the op.

A code may differ by one where a value lies near the middle of two, so inputs keep away from those places,
or scales are powers of two and ties round alike everywhere.
"""

from functools import partial

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

from rushlight.testing import Call, Case, Dim, integers, randn, suite, uniform, values
from tests.support.quantization import near_codes

decomposed = torch.ops.quantized_decomposed


class Holding(nn.Module):
    """A function of the inputs, then of some constants."""

    def __init__(self, function, *constants):
        super().__init__()
        self.function = function
        self.constants = nn.ParameterList(nn.Parameter(x, requires_grad=False) for x in constants)

    def forward(self, *inputs):
        return self.function(*inputs, *self.constants)


def codes(*shape, most=128):
    return torch.randint(-most, most, shape, dtype=torch.int8)


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-8, -5, shape)


def with_torchao(module, examples, shapes, *, activations=False, group=32):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, quantize_
    from torchao.quantization.granularity import PerGroup
    from torchao.utils import unwrap_tensor_subclass

    if activations:
        config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(group))
    else:
        config = IntxWeightOnlyConfig(torch.int4, PerGroup(group))
    quantize_(module, config, lambda layer, _: isinstance(layer, nn.Linear | nn.Embedding))
    return unwrap_tensor_subclass(module)


def with_pt2e(module, examples, shapes, *, bits):
    from executorch.backends.vulkan.quantizer import vulkan_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = vulkan_quantizer.get_symmetric_quantization_config(weight_bits=bits)
    captured = torch.export.export(module, examples, dynamic_shapes=shapes).module(check_guards=False)
    observed = prepare_pt2e(captured, vulkan_quantizer.VulkanQuantizer().set_global(config))
    observed(*examples)
    return convert_pt2e(observed)


@suite(golden_dtype="float32")
def through_halves():
    """The model's own conversion rounds, and is not taken for the exporter's `force_fp16`."""
    for name, options in (("plain", {}), ("forced", {"force_fp16": True})):
        yield Case(
            name,
            lambda x: (x.half().float(), x.abs().half().float() + x),
            [values([1000.3, 70000.0, 3.3])],
            export_options=options,
            atol=1e-6,
            rtol=1e-6,
        )


@suite(golden_dtype="float32")
def quantized_weights():
    rows = Dim("rows", max=9)
    yield Case(
        "int4_padded",
        nn.Linear(36, 12),
        [randn(rows, 36)],
        calls=[Call(), Call(rows=1, dispatches=1)],
        prepare=partial(with_torchao, group=12),
    )
    yield Case("int4_embedding", nn.Embedding(11, 64), [integers(2, rows, high=11)], prepare=with_torchao)
    for bits in (8, 4):
        yield Case(
            f"int{bits}_by_row", nn.Linear(10, 7), [randn(3, 10)], prepare=partial(with_pt2e, bits=bits)
        )
    yield Case(
        "8da4w",
        nn.Linear(128, 128),
        [randn(Dim("rows", max=256), 128)],
        # Without the rounding, results would be off by twenty times the tolerance.
        calls=[Call(near_codes(count, 128, seed=count)) for count in (256, 1, 64, 65)],
        prepare=partial(with_torchao, activations=True),
    )
    yield Case(
        "8da4w_unfused",
        nn.Linear(32, 8),
        [near_codes(3, 32)],
        prepare=partial(with_torchao, activations=True),
        via="compile",
    )

    def embeddings(indices, packed, table, scales, zeros):
        return {
            "nibbles": decomposed.embedding_4bit.dtype(
                packed, scales, None, -8, 7, indices, dtype=torch.float32
            ),
            "bytes": decomposed.embedding_byte(table, scales, zeros, -128, 127, indices),
        }

    import executorch.exir  # noqa: F401

    constants = codes(5, 4).view(torch.uint8), codes(5, 8), torch.rand(5, 2), codes(5, 2).float()
    yield Case("embeddings", Holding(embeddings, *constants), [integers(rows, high=5)], via="portable")


@suite(golden_dtype="float32")
def quantization():
    def fixed(x, scales, zeros):
        per_tensor = decomposed.quantize_per_tensor(x, 0.125, 3, 0, 255, torch.uint8)
        per_channel = decomposed.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
        return [
            per_tensor,
            decomposed.dequantize_per_tensor(per_tensor, 0.125, 3, 0, 255, torch.uint8),
            per_channel,
            decomposed.dequantize_per_channel(per_channel, scales, zeros, 1, -128, 127, torch.int8),
        ]

    import executorch.kernels.quantized  # noqa: F401

    # Sixteenths hold ties, which go to the even code, and values beyond both ends of the range.
    sixteenths = np.arange(-600, 600, 25, dtype=np.float32).reshape(2, 3, 8) / 16
    yield Case(
        "fixed", Holding(fixed, powers_of_two(3) * 16, codes(3, most=9).long()), [sixteenths], via="portable"
    )

    def chosen(x, table, group_scales):
        limits = -128, 127, torch.int8
        scale, zero = decomposed.choose_qparams.tensor(x[0], -128, 127, 1e-7, torch.int8)
        scales, zeros = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = decomposed.quantize_per_token(x, scales, zeros, *limits)
        return {
            "tensor": decomposed.quantize_per_tensor.tensor(x[0], scale, zero, *limits),
            "tokens": decomposed.dequantize_per_token(tokens, scales, zeros, *limits, torch.float32),
            "groups": decomposed.dequantize_per_channel_group(table, group_scales, None, *limits, 4, x.dtype),
            "unsigned": torch.ops.torchao.choose_qparams_affine(x, "ASYMMETRIC", [1, 8], torch.uint8),
            "symmetric": [
                torch.ops.torchao.choose_qparams_affine(x, mapping, [1, 4], torch.int8, -8, 7)
                for mapping in ("SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR")
            ],
        }

    import torchao.quantization  # noqa: F401

    yield Case("chosen", Holding(chosen, codes(3, 8), torch.rand(3, 2)), [near_codes(4, 8)], via="compile")


def rounded(x, scale=2.0**-4, zero=-7):
    """The pair of ops that a static quantiser puts on a tensor."""
    limits = -128, 127, torch.int8
    return decomposed.dequantize_per_tensor(
        decomposed.quantize_per_tensor(x, scale, zero, *limits), scale, zero, *limits
    )


class Int8Layer(nn.Module):
    """A layer as a static quantiser leaves it, with scales that keep every sum exact in eager's f32."""

    def __init__(self, function, *shape, outputs=None, axis=0, **options):
        super().__init__()
        self.function, self.axis, self.options = function, axis, options
        self.register_buffer("weight", codes(*shape, most=127))
        self.register_buffer("scales", powers_of_two(shape[axis]) / 4)
        self.register_buffer("zeros", torch.zeros(shape[axis], dtype=torch.int64))
        self.register_buffer("bias", codes(outputs or shape[axis]) / 64)

    def forward(self, x):
        limits = -127, 127, torch.int8
        weight = decomposed.dequantize_per_channel(self.weight, self.scales, self.zeros, self.axis, *limits)
        return self.function(x, weight, self.bias, **self.options)


class Int8Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = Int8Layer(functional.conv2d, 8, 3, 3, 2, padding=1, groups=2)
        self.depthwise = Int8Layer(functional.conv2d, 8, 1, 3, 3, padding=1, groups=8)
        self.pointwise = Int8Layer(functional.conv2d, 12, 8, 1, 1)
        self.transposed = Int8Layer(functional.conv_transpose2d, 3, 5, 3, 2, axis=1, stride=2, padding=1)

    def forward(self, x):
        x = rounded(self.grouped(rounded(x, zero=20)).relu(), zero=-128)
        # No `alpha`, which the exporter drops from a quantised sum.
        x = rounded(x + rounded(self.depthwise(x), 2.0**-5))
        x = rounded(
            functional.pixel_shuffle(rounded(self.pointwise(rounded(x.relu(), zero=-90))), 2), 2.0**-3
        )
        return rounded(self.transposed(x))


class Int8Linears(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.to_codes = Int8Layer(functional.linear, 8, depth)
        self.to_floats = Int8Layer(functional.linear, 4, 8)

    def forward(self, x):
        return self.to_floats(rounded(self.to_codes(rounded(x, zero=11)).relu(), 2.0**-2))


@suite(golden_dtype="float32", atol=0, rtol=0)
def static_int8():
    yield Case("convolutions", Int8Convolutions(), [uniform(1, 6, 5, 7, low=-9, high=9)])
    yield Case("linears", Int8Linears(1024), [randn(3, 1024, std=2)])
