"""Convolutions. `test_window_options.py` sweeps the options; these show that the kernels serve them."""

import torch
from torch import nn
from torch.nn import functional

from rushlight.testing import Call, Case, Dim, integers, randn, suite


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(6, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6)
        for statistic in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(statistic, 0.5, 2)

    def forward(self, x):
        return (self.norm(self.convolution(x)) + x).relu()


@suite()
def convolution():
    batch, height, width = Dim("batch", max=3), Dim("height", min=5, max=13), Dim("width", min=5, max=12)
    yield Case("epilogue", Residual(), [randn(2, 6, 7, 8)], calls=[Call(dispatches=1)], via="compile")
    yield Case(
        "dynamic_clamped",
        nn.Sequential(nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), nn.ReLU6()),
        [randn(batch, 3, height, width, std=6)],
        calls=[Call(), Call(batch=1, height=5, width=7), Call(batch=0), Call(height=12, dispatches=1)],
    )
    yield Case(
        "separable",
        nn.Sequential(
            nn.Conv2d(3, 6, 5, 2, 2, groups=3), nn.Conv2d(6, 8, 1, groups=2, bias=False), nn.ReLU()
        ),
        [randn(1, 3, 9, 11)],
        calls=[Call(dispatches=2)],
    )
    # The partitioner takes a convolution, and joins a clamp to it, only at a batch of one.
    yield Case(
        "many_tiles", nn.Sequential(nn.Conv2d(9, 70, 3, padding=1), nn.ReLU6()), [randn(1, 9, 9, 15, std=6)]
    )
    yield Case(
        "one_axis",
        nn.Sequential(nn.Conv1d(2, 4, 3, padding=2, dilation=2), nn.ConvTranspose1d(4, 3, 4, 3, 1, 2)),
        [randn(2, 2, width)],
        via="portable",
    )
    yield Case(
        "three_axes",
        nn.Sequential(nn.Conv3d(2, 4, (1, 2, 3), (1, 2, 1), 1), nn.ConvTranspose3d(4, 2, 2, (2, 1, 2))),
        [randn(1, 2, 3, 5, 4)],
        via="compile",
    )
    yield Case(
        "transposed",
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=(1, 2)),
        [randn(2, 4, 5, 6)],
    )
    yield Case(
        "other_types",
        lambda x, weight, i: {
            "half": functional.conv1d(x, weight, padding=1),
            "bfloat": functional.conv1d(x.bfloat16(), weight[:, :1].bfloat16(), groups=2),
            "integer": functional.conv1d(i, i[:, :, :2]),
        },
        [randn(1, 2, 9, dtype="float16"), randn(4, 2, 3, dtype="float16"), integers(2, 3, 5, high=9000)],
        via="compile",
    )
    yield Case(
        "columns",
        lambda x: {
            "unfolded": (patches := functional.unfold(x, (2, 3), (2, 1), 1, (1, 2))),
            "folded": functional.fold(torch.sin(patches), x.shape[2:], (2, 3), (2, 1), 1, (1, 2)),
        },
        [randn(batch, 2, 5, 6)],
        via="compile",
    )
