"""Decompositions of our own, for ops whose usual ones end in what neither we nor ExecuTorch can hold."""

from __future__ import annotations

from collections.abc import Callable, Set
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


LINALG_RULES: dict[Any, Callable[..., Any]] = {
    aten.linalg_cholesky.default: _asserting(torch.linalg.cholesky_ex),
    aten.linalg_inv.default: _asserting(torch.linalg.inv_ex),
    aten.inverse.default: _asserting(torch.linalg.inv_ex),
    aten.linalg_solve.default: _asserting(torch.linalg.solve_ex),
}


def _grouped_product(x: Any, matrices: Any, offs: Any = None, *_: Any, **__: Any) -> Any:
    """Every row meets every matrix, and keeps its own group's product."""
    products = x @ matrices
    if offs is None:
        return products
    rows = torch.arange(x.shape[0])
    groups = (offs[:-1] <= rows[:, None]).sum(1)
    return torch.where(rows[:, None] < offs[-1], products[groups, rows], 0)


# ExecuTorch needs an out-variant of each op, and the ops of these two tables have none.
_RULES_BY_NAME: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm.default": _grouped_product,
    "transformers.grouped_mm_fallback.default": _grouped_product,
}
_RANDOM_RULES: dict[Any, Callable[..., Any]] = {
    aten.bernoulli.p: lambda x, p, **_: (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype),
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0, **_: torch.randn_like(x) * std + mean,
}
# Random ops that most models have. They export as they are.
_COMMON = {aten.dropout.default, aten.scaled_dot_product_attention.default}


def rules_for_a_file(ops: Set[Any]) -> dict[Any, Callable[..., Any]]:
    """What a program with these ops needs before ExecuTorch exports it. Mostly that is nothing.

    The rules also bring to light the assertions within `one_hot` and the linear algebra.
    """
    rules = {op: _RULES_BY_NAME[str(op)] for op in ops if str(op) in _RULES_BY_NAME}
    rules |= {op: rule for op, rule in LINALG_RULES.items() if op in ops}
    seeded = {op for op in ops - _COMMON if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())}
    if opened := seeded | ops & {aten.one_hot.default}:
        usual = torch.export.default_decompositions()
        rules |= {op: usual[op] for op in opened if op in usual} | _RANDOM_RULES
    return rules
