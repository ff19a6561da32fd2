"""ExecuTorch's training ops, and the backward ops, each given what its forward op would have left."""

import executorch.backends.vulkan.custom_ops_lib  # noqa: F401
import torch
from torch import nn
from torch.nn import functional

from rushlight.frontends.export.losses import linear_cross_entropy
from rushlight.testing import Call, Case, Dim, booleans, integers, randn, suite, uniform, values

aten, et_vk = torch.ops.aten, torch.ops.et_vk
ALL = [True] * 3


def wavy(y):
    """A gradient for any result, in which neighbours differ."""
    return torch.sin(torch.arange(y.numel(), dtype=y.dtype)).reshape(y.shape)


def stepped(step, *tensors):
    return step(*tensors, 0.1, 0.8, 0.9, 1e-3, 0.2, 0.36, 0.19)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(256, (12, 32), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(2, 12) / 4)

    def forward(self, dy):
        return et_vk.linear_q4gsw_backward(dy, self.packed, self.scales, 32)

    def in_float64(self, dy):
        codes = torch.stack([self.packed % 16, self.packed // 16], -1).flatten(1).double() - 8
        return (dy.double() @ (codes * self.scales.T.repeat_interleave(32, 1))).float()


@suite()
def executorch_training():
    """The stock exporter cannot write those that go through `compile`."""
    yield Case(
        "adamw_step",
        lambda *tensors: stepped(et_vk.adamw_step, *(x.clone() for x in tensors)),
        [randn(3, 4), randn(3, 4), uniform(3, 4), randn(3, 4)],
        calls=[Call(route="in_place", software_route="in_place")],
        via="compile",
    )
    yield Case(
        "loss_and_weight_gradient",
        lambda logits, labels, x: (*et_vk.fused_ce(logits, labels, 3.0), et_vk.linear_dW(logits, x)),
        [randn(5, 37, std=20), values([36, -1, 0, -100, 7]), randn(5, 6)],
        calls=[Call(), Call(None, values([37, 0, 0, 0, 0]), error="out of range")],
    )
    for name, rows in (("linear_q4gsw_backward", 1), ("linear_q4gsw_backward_in_tiles", 10)):
        options = {"golden_fn": (frozen := Frozen()).in_float64, "via": "compile", "heavy": rows > 1}
        yield Case(name, frozen, [randn(1, rows, 12)], **options)
    yield Case(
        "q4gsw_requant",
        lambda latent, scales: [et_vk.q4gsw_requant(x, scales, 4) for x in (latent, latent[:, :7])],
        [randn(3, 8, std=3), values([[0.5, 0.0, -0.25], [2.0, 1.0, 0.125]])],
        via="compile",
    )


def convolved(x, weight, stride, padding, dilation, *, transposed=False, extra=0, groups=1):
    options = [[n] * (x.dim() - 2) for n in (stride, padding, dilation)]
    options += [transposed, [extra] * (x.dim() - 2), groups]
    y = aten.convolution(x, weight, None, *options)
    return aten.convolution_backward(wavy(y), x, weight, [y.shape[1]], *options, ALL)


def pooled(x, rank):
    def op(name):
        return getattr(aten, name.format(rank))

    sliding = [[3, 3, 2][-rank:], [2, 2, 1][-rank:], [1] * rank]  # The kernel, the stride and the padding.
    results = {}
    for dilation, ceil in [([1, 1], False), ([2, 2], True)] if rank == 2 else [([1, 1, 1], False)]:
        y, winners = op("max_pool{}d_with_indices")(x, *sliding, dilation, ceil)
        backward = op("max_pool{}d_with_indices_backward")
        results[f"max {ceil}"] = backward(wavy(y), x, *sliding, dilation, ceil, winners)
    for options in [(True, False, None), (False, True, 5)] if rank == 2 else [(True, True, None)]:
        y = op("avg_pool{}d")(x, *sliding, *options)
        results[f"mean {options}"] = op("avg_pool{}d_backward")(wavy(y), x, *sliding, *options)
    y, winners = op("adaptive_max_pool{}d")(x, [2, 4, 9][-rank:])
    results["adaptive max"] = op("adaptive_max_pool{}d_backward")(wavy(y), x, winners)
    results["adaptive mean"] = op("_adaptive_avg_pool{}d_backward")(wavy(y), x)
    return results


def normed(x, weight, mean, variance):
    dy, sizes = wavy(x), (x.shape[0], 6, 6, 2)
    _, *layer = aten.native_layer_norm(x, [6], weight, weight, 1e-5)
    _, *group = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    batch = aten._native_batch_norm_legit_functional(x, weight, weight, mean, variance, True, 0.1, 1e-5)
    return {
        "layer": aten.native_layer_norm_backward(dy, x, [6], *layer, weight, weight, ALL),
        "group": aten.native_group_norm_backward(dy, x, *group, weight, *sizes, ALL),
        "batch forward": batch,
        "batch": aten.native_batch_norm_backward(dy, x, weight, mean, variance, *batch[1:3], True, 1e-5, ALL),
        "frozen batch": aten.native_batch_norm_backward(
            dy, x, weight, mean, variance, None, None, False, 1e-5, ALL
        ),
    }


def attended(q, k, v, mask=None, *, causal=False, scale=None):
    options = {"attn_mask": mask, "scale": scale}
    y, log_totals = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return y, log_totals, *backward(wavy(y), q, k, v, y, log_totals, 0.0, causal, **options)


def by_autograd(x, weight, bias, labels):
    with torch.enable_grad():
        operands = [v.double().requires_grad_() for v in (x, weight, bias)]
        loss = functional.cross_entropy(
            functional.linear(*operands), labels, ignore_index=-1, reduction="sum"
        )
        return [v.float() for v in (loss, *torch.autograd.grad(loss, operands))]


@suite()
def backward():
    yield Case(
        "convolution",
        lambda x, w: convolved(x, w, 2, 1, 1, groups=2),
        [randn(2, 2, 6, 5), randn(2, 1, 3, 2)],
        via="compile",
    )
    yield Case(
        "convolution_options",
        lambda x, weight: {
            "strided": convolved(x, weight, 2, 1, 1, groups=2),
            "depthwise": convolved(x[:, :, 0], weight[:, :1, 0], 3, 0, 2, groups=4),
            "transposed": convolved(x, weight, 2, 1, 2, transposed=True, extra=1),
            "few places": convolved(x[:, :2, :3, :2], weight, 1, 0, 1),
        },
        [randn(Dim("n", min=1, max=3), 4, 8, 7), randn(4, 2, 3, 2)],
        via="compile",
        heavy=True,
    )
    yield Case("pooling", lambda x: (pooled(x, 2), pooled(x, 3)), [randn(2, 4, 6, 7)], via="compile")
    yield Case(
        "norms",
        normed,
        [randn(Dim("n", min=1, max=5), 6, 6, mean=3), randn(6), randn(6), uniform(6, low=0.5)],
        via="compile",
    )
    yield Case(
        "embedding_and_dropout",
        lambda dy, indices, kept: {
            "plain": aten.embedding_dense_backward(dy, indices, 7, -1, False),
            "padded and scaled": aten.embedding_dense_backward(dy, indices, 7, 2, True),
            "dropout": aten.native_dropout_backward(dy, kept, 1.25),
        },
        [randn(2, 9, 4), integers(2, 9, high=5), booleans(2, 9, 4)],
        via="compile",
    )
    length = Dim("length", min=1, max=70)
    routes = {"route": "attention_backward", "software_route": "attention_backward_serial"}
    for name, channels in (("causal_attention", 4), ("wide_causal_attention", 36)):
        yield Case(
            name,
            lambda q, k, v: attended(q, k, v, causal=True),
            [randn(2, heads, length, channels) for heads in (4, 2, 2)],
            calls=[Call(**routes), Call(length=1), Call(length=33)],
            via="compile",
            limits={"max-compute-invocations-per-workgroup": 16} if channels == 4 else {},
            heavy=channels > 4,
        )
    yield Case(
        "masked_attention",  # Some queries see no key at all.
        lambda q, k, v, mask: attended(
            q, k, v, mask.masked_fill(mask < mask[:, :1] ** 2 * 3 - 2, -torch.inf), scale=0.3
        ),
        [randn(1, 2, 19, 6), randn(1, 2, 41, 6), randn(1, 2, 41, 6), randn(19, 41)],
        limits={"max-compute-workgroup-storage-size": 4096},
        via="compile",
        heavy=True,
    )
    yield Case(
        "linear_cross_entropy",
        lambda *inputs: linear_cross_entropy(*inputs, 4, True),
        [randn(11, 8), randn(12, 8), randn(12), integers(11, low=-1, high=5)],
        golden_fn=by_autograd,
        via="compile",
    )
