"""Decompositions of our own, for ops whose usual ones end in what neither we nor ExecuTorch can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _asserting(op: Any) -> Callable[..., Any]:
    """PyTorch checks LAPACK's `info` with an op that has effects. An assertion says the same."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        result, info = op(*args, **kwargs)
        aten._assert_async.msg((info == 0).all(), "a matrix is singular, or not positive definite")
        return result

    return rule


LINALG_RULES = {
    aten.linalg_cholesky.default: _asserting(torch.linalg.cholesky_ex),
    aten.linalg_inv.default: _asserting(torch.linalg.inv_ex),
    aten.inverse.default: _asserting(torch.linalg.inv_ex),
    aten.linalg_solve.default: _asserting(torch.linalg.solve_ex),
}

# ExecuTorch needs an out-variant of each op, and these have none.
RANDOM_RULES = {
    aten.bernoulli.p: lambda x, p, **_: (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype),
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0, **_: torch.randn_like(x) * std + mean,
}
