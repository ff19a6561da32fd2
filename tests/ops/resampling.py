"""Interpolation, grid sampling, pixel shuffles, and distances."""

from math import inf

import torch
from torch.nn import functional
from torch.nn.functional import grid_sample, interpolate

from rushlight.testing import Call, Case, Dim, integers, randn, suite, uniform


@suite()
def resampling():
    height, width = Dim("height", min=4, max=26), Dim("width", min=4, max=9)
    yield Case(
        "upsample",
        lambda x: {
            "doubled": interpolate(x, scale_factor=2),
            "nearest": interpolate(x, size=(7, 3)),
            "bilinear": interpolate(x, scale_factor=(1.5, 2), mode="bilinear"),
            "corners": interpolate(x, size=(9, 1), mode="bilinear", align_corners=True),
        },
        [randn(2, 3, 5, 4)],
    )
    yield Case(
        "dynamic",
        lambda x: {
            "nearest": interpolate(x, size=(22, 15)),
            "exact": interpolate(x, size=(7, 11), mode="nearest-exact"),
            "bicubic": interpolate(x, size=(5, 12), mode="bicubic"),
        },
        [randn(1, 2, height, width)],
        # In f32, 26 / 22 * 11 falls just short of 13, and PyTorch takes the pixel before.
        calls=[Call(), Call(height=10, width=5), Call(height=14, width=6)],
        golden_dtype="float32",
        via="compile",
    )
    yield Case(
        "factors_that_keep_or_double_an_axis",
        lambda x: [interpolate(x, scale_factor=(factor, 2.0)) for factor in (1.2, 2.2)],
        [randn(1, 1, 4, Dim("columns", min=2, max=63))],
        calls=[Call(columns=columns) for columns in (3, 60, 62, 63)],  # PyTorch changes kernel on the way.
    )
    yield Case(
        "antialiased",
        lambda x: [interpolate(x, (4, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
        [randn(1, 2, 13, 5)],
        via="compile",
    )
    yield Case(
        "grid",
        lambda x, grid: {
            "bilinear": grid_sample(x, grid, padding_mode="border", align_corners=True),
            "nearest": grid_sample(x, grid, "nearest", "zeros", False),
            "bicubic": grid_sample(x, grid, "bicubic", "reflection", False),
        },
        [randn(2, 3, 5, 4), uniform(2, 3, 6, 2, low=-2, high=2)],
    )
    yield Case(
        "shuffles",
        lambda x, i: [functional.pixel_shuffle(x, 2), functional.pixel_unshuffle(i, 3)],
        [randn(2, 8, 3, width), integers(2, 6, 9)],
        via="compile",
    )


@suite()
def distances():
    yield Case(
        "rows",
        lambda x, y: {
            "near": torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist"),
            "largest": torch.cdist(x, y, inf),
            "pairs": torch.pdist(x, 1.5),
        },
        [randn(30, 5, mean=100), randn(2, 3, 5, mean=100)],
        via="portable",
    )
