"""Batches of small matrices."""

import torch
from torch import linalg

from rushlight.testing import Call, Case, Dim, randn, suite, values

BATCH = Dim("batch", max=70)


def factored(a, b):
    """Rolling the rows takes the large diagonal away, so that elimination must swap them."""
    a = (a + 6 * torch.eye(a.shape[-1], dtype=a.dtype)).roll(1, -2)
    positive = a @ a.mT / 36
    factor = linalg.cholesky_ex(positive).L
    return {
        "inv": linalg.inv_ex(a).inverse,
        "det": linalg.det(a),
        "slogdet": tuple(linalg.slogdet(a)),
        "solve": linalg.solve_ex(a, b[None]).result,
        "triangular": linalg.solve_triangular(positive, b, upper=True),
        "cholesky": factor,
        "cholesky_solve": torch.cholesky_solve(b, factor),
    }


def options(a, b):
    a = a + 6 * torch.eye(3, dtype=a.dtype)
    return {
        "vector": linalg.solve(a, b[:, 0]),
        "vectors": linalg.solve(a, a[:, 0] + 1),
        "right": linalg.solve(a, b.mT[None], left=False),
        "unit": linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
        "upper": linalg.cholesky(a, upper=True),
        "logdet": a.logdet(),
    }


@suite()
def matrices():
    yield Case("factored", factored, [randn(BATCH, 3, 3), randn(3, 2)], via="compile")
    yield Case("options", options, [randn(2, 3, 3), randn(3, 2)], via="compile", heavy=True)
    size = Dim("size", min=2, max=64)
    inputs = [randn(2, size, size, std=0.3), randn(size, 2)]

    def largest(a, b):
        a = (a + 6 * torch.eye(a.shape[-1], dtype=a.dtype)).flip(-2)
        return linalg.solve(a, b[None]), *linalg.slogdet(a)

    yield Case("largest", largest, inputs, via="compile", heavy=True)
    singular = values([[1.0, 2.0], [2.0, 4.0]])
    yield Case(
        "singular",
        lambda a, b: (linalg.inv(a), linalg.det(b), linalg.cholesky_ex(b).info),
        [values([[0.0, 2.0], [1.0, 3.0]]), singular],
        calls=[Call(), Call(singular, error="singular")],
        via="compile",
    )
