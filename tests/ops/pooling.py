"""Pooling."""

from math import inf, nan

from torch.nn import functional

from rushlight.testing import Case, Dim, integers, randn, suite, values


@suite()
def pooling():
    height, width = Dim("height", min=5, max=13), Dim("width", min=5, max=12)
    yield Case(
        "sliding",
        lambda x: {
            "max": functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            "average": functional.avg_pool2d(x, (2, 3), 2, (0, 1), ceil_mode=True, count_include_pad=False),
        },
        [randn(2, 3, 8, 11)],
    )
    yield Case(
        "dynamic",
        lambda x: {
            "max": functional.max_pool2d(x, 2, 1, 1, dilation=2),
            "average": functional.avg_pool2d(x, 3, 2, 1),
            "adaptive": functional.adaptive_avg_pool2d(x, (3, 4)),
        },
        [randn(1, 2, height, width)],
        via="compile",
    )
    yield Case(
        "windows_larger_than_the_input",
        lambda x: {
            "whole": functional.avg_pool2d(x, 40000, ceil_mode=True),
            "padded": functional.avg_pool2d(x, 20, 9, 6, ceil_mode=True),
            "max": functional.max_pool2d(x, 9, 9, 4, dilation=2, ceil_mode=True, return_indices=True),
        },
        [randn(2, 3, 7, 11)],
        via="compile",
    )
    yield Case(
        "three_axes",
        lambda x: {
            "max": functional.max_pool3d(x, (2, 1, 3), padding=(1, 0, 1), return_indices=True),
            "average": functional.avg_pool3d(x, 2, divisor_override=3),
            "adaptive": functional.adaptive_max_pool3d(x, (2, 3, 7), return_indices=True),
        },
        [randn(2, 5, 4, 6)],
        via="compile",
    )
    yield Case(
        "special_values",
        lambda x, i, half: {
            "max": functional.max_pool2d(x, (1, 2), padding=(0, 1), return_indices=True),
            "integer_max": functional.max_pool2d(i, 2, padding=1),
            "integer_average": functional.avg_pool2d(i, 2),
            "half_average": functional.avg_pool2d(half, 2),  # The sum is beyond an f16's range.
            "empty": functional.max_pool2d(i[:0], 2),
        },
        [
            values([[[-inf, 1.0, nan, inf, 2.0, -3.0]]]),
            integers(1, 2, 4, 4, low=-99, high=-1),
            randn(1, 2, 2, mean=4e4, std=1e3, dtype="float16"),
        ],
        via="compile",
    )
