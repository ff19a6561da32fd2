"""Gradients of a norm and of cross-entropy, and the means to take a large loss in pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rushlight.core.dtypes import Array
from rushlight.ir.elementwise import apply, where, widen
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import iota
from rushlight.ir.movement import take_along
from rushlight.ir.reductions import mean, reduce
from rushlight.ir.views import unsqueeze


@dataclass(frozen=True)
class After(Primitive):
    """The first operand, once the others have been computed too.

    A value is computed when the first result needs it. Were a loss summed over all its pieces before any of
    their gradients, every piece's logits would wait in memory. So each partial sum comes after its gradients.
    """

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return arrays[0]


def cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    """The summed loss of `logits [R, V]`, and its gradient. Rows with a negative label are ignored."""
    logits, labels = widen(logits), unsqueeze(labels, 1)
    largest = reduce("max", logits, [1], keep=True)
    log_total = largest + apply("log", reduce("sum", apply("exp", logits - largest), [1], keep=True))
    picked = take_along(logits, 1, apply("maximum", labels, 0))
    gradient = apply("exp", logits - log_total) - widen(apply("eq", iota(logits.shape[1]), labels))
    return reduce("sum", where(labels < 0, 0.0, log_total - picked), [0, 1]), where(labels < 0, 0.0, gradient)


def norm_gradient(dy: Value, normed: Value, factor: Value, axes: Sequence[int], *, center: bool) -> Value:
    """The gradient of `x`, where `normed` is `x`, less its mean if `center`, times its `factor`."""
    dx = dy - normed * mean(dy * normed, axes, keep=True)
    return (dx - mean(dy, axes, keep=True) if center else dx) * factor
