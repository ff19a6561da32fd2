"""Softmax and the norms."""

from math import inf

import torch
from torch import nn
from torch.nn import functional

from rushlight.testing import Call, Case, Dim, ramp, randn, suite, uniform, values

aten = torch.ops.aten


@suite()
def softmax():
    yield Case(
        "axes",
        lambda x: {"last": x.softmax(-1), "first": x.softmax(0), "log": x.log_softmax(1)},
        [randn(3, Dim("rows", max=5), Dim("columns", max=37), std=30)],
    )
    yield Case(
        "special_values",
        lambda x, half: {
            "plain": x.softmax(-1),
            "safe": aten._safe_softmax(x, -1),
            "log": x.log_softmax(-1),
            "half": half.softmax(0, dtype=torch.float32),
            "scalar": x[1, 0].softmax(0),
            "empty": x[:, :0].log_softmax(1),
        },
        [values([[-inf, -inf], [1000.0, -inf], [-1000.0, -1001.0]]), values([6e4, 6e4, -6e4], "float16")],
        via="compile",
    )
    yield Case("beyond_one_grid", lambda x: x.softmax(1)[-3:], [ramp(65537, 2, low=0, high=0)])
    yield Case("long_row", lambda x: x.softmax(1)[:, ::97], [randn(2, 20001, std=3)], atol=1e-8)


@suite()
def norms():
    rows = Dim("rows", max=7)
    yield Case(
        "layer",
        lambda x, weight, bias: {
            "last": aten.native_layer_norm(x, [6], weight[0], bias[0], 1e-5),
            "plane": functional.layer_norm(x, (3, 6), weight, bias),
        },
        [randn(rows, 3, 6, mean=50), randn(3, 6), randn(3, 6)],
    )
    yield Case(
        "whole_ops",
        lambda x, weight, variance: {
            "layer": functional.layer_norm(x, (4, 5)),
            "rms": functional.rms_norm(x * 1e-3, (5,), x[0, 0], 1e-6),
            "default_eps": functional.rms_norm(x * 1e-4, (4, 5)),
            "group": functional.group_norm(x, 2, weight, variance),
            "instance": functional.instance_norm(x, weight=weight),
            "batch": functional.batch_norm(x, weight, variance),
            "by_batch": functional.batch_norm(x, None, None, weight, training=True),
        },
        [randn(Dim("rows", min=1, max=7), 4, 5), randn(4), uniform(4, low=0.5)],
        golden_dtype="float32",
        via="compile",
    )
    yield Case(
        "channels",
        lambda x, weight, bias, variance: {
            "group": aten.native_group_norm(x, weight, bias, 2, 6, 15, 3, 1e-5),
            "batch": functional.batch_norm(x, bias, variance, weight, bias),
            "instance": functional.instance_norm(x),
        },
        [randn(2, 6, 3, 5), randn(6), randn(6), uniform(6, low=0.5)],
    )
    yield Case(
        "long_groups",
        nn.Sequential(nn.GroupNorm(5, 5), nn.MaxPool3d(1, 10)),
        [randn(1, 5, 41, 41, 41, mean=3)],
        via="compile",
    )
    yield Case(
        "half_squares",
        lambda x: [functional.layer_norm(x, (4,)), functional.rms_norm(x, (4,), eps=1e-6)],
        [values([800.0, -800.0, 0.0, 0.0], "float16")],
        via="compile",
    )
    yield Case(
        "written_out_rms",
        lambda x, weight: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight,
        [randn(2, rows, 66, std=3e-3), randn(66)],
        calls=[Call(dispatches=1), Call(rows=1)],
    )
    yield Case(
        "written_out_in_half_precision",
        lambda x, weight: written_out_layer_norm(x) @ weight,
        [values([[800.0, -800.0, 0.0, 0.0]]), values(torch.eye(4).tolist())],
        load_options={"precision": "f16"},
        rtol=1e-3,
    )


def written_out_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
