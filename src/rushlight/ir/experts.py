"""Mixtures of experts: sending each token to a few experts, and multiplying it by their matrices.

Each pair of a token and a chosen expert gets a row, and the rows are sorted by expert. `groups` describes
that order: the row at which each of the E experts starts, the count of rows, and then each row's expert.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import constant
from rushlight.ir.matmul import activate
from rushlight.ir.reference import computed
from rushlight.ir.views import narrow


@dataclass(frozen=True)
class RouteTokens(Primitive):
    """Chooses the `top_k` highest of each token's `scores [T, E]`. Of equal scores, the first wins.

    It gives each choice's softmax weight `[T, top_k]`, its row `[T, top_k]`, each row's token, and `groups`.
    """

    top_k: int
    renormalize: bool
    """Whether the softmax is over the chosen scores alone."""

    def infer(self, *inputs: Value) -> list[Type]:
        tokens, experts = inputs[0].shape
        choices, rows = (tokens, self.top_k), tokens * self.top_k
        shapes = [choices, (rows,), (experts + 1 + rows,)]
        return [Type(choices, DType.F32), *(Type(shape, DType.I32) for shape in shapes)]

    def evaluate(self, live: Live, *arrays: Array) -> list[Array]:
        [scores] = arrays
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.top_k]
        powers = np.exp(scores - scores.max(1, keepdims=True))
        kept = np.take_along_axis(powers, chosen, 1)
        order = np.argsort(chosen, axis=None, kind="stable")
        experts = chosen.reshape(-1)[order]
        return [
            kept / (kept if self.renormalize else powers).sum(1, keepdims=True),
            np.argsort(order).reshape(chosen.shape),
            order // self.top_k,
            np.concatenate([np.searchsorted(experts, np.arange(scores.shape[1] + 1)), experts]),
        ]


@dataclass(frozen=True)
class GroupedLinear(Primitive):
    """Each row of `x [P, K]` times the rows of its own expert's matrix. The third operand is `groups`.

    `weight` holds the matrices of `experts`, end to end. Rows of any other expert get no defined result.
    """

    experts: range
    gated: bool = False
    """As for `Linear`. `weight` then holds every gate matrix, and after them every up matrix."""
    paired: bool = False
    """Each expert's up matrix follows its gate matrix instead."""
    activation: str = "silu"

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def strides(self) -> tuple[int, int]:
        """In matrices of `weight`: from an expert to the next, and from a gate matrix to its up matrix."""
        return (2, 1) if self.paired else (1, len(self.experts))

    def infer(self, *inputs: Value) -> Type:
        x, weight, _ = inputs
        return Type((x.shape[0], weight.shape[0] // (len(self.experts) * self.halves)), DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        x, weight, groups = arrays
        matrices = weight.reshape(len(self.experts) * self.halves, -1, x.shape[1])
        result, (to_next, to_up) = np.zeros((len(x), matrices.shape[1])), self.strides
        for number, expert in enumerate(self.experts):
            rows = slice(groups[expert], groups[expert + 1])
            y = x[rows] @ matrices[number * to_next].T
            if self.gated:
                up = x[rows] @ matrices[number * to_next + to_up].T
                y = computed(activate(self.activation, constant(y))) * up
            result[rows] = y
        return result


def count_of_experts(groups: Value, rows: expr.Size) -> int:
    return expr.upper(groups.shape[0] - rows - 1)


def expert_of_rows(groups: Value, rows: expr.Size) -> Value:
    return narrow(groups, 0, count_of_experts(groups, rows) + 1, rows)
