"""Optimisers' update rules, as torch defines them, and the primitive that applies one without a copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rushlight.ir.elementwise import apply, cast, where
from rushlight.ir.graph import Node, Type, Value
from rushlight.ir.reductions import Composite

Rule = Callable[..., list[Value]]


@dataclass(frozen=True)
class InPlace(Composite):
    """The first `count` operands, which share a shape, after an elementwise rule of all the operands."""

    rule: Rule
    count: int

    @property
    def overwrites(self) -> Mapping[int, int]:  # type: ignore[override]
        return {position: position for position in range(self.count)}

    def infer(self, *inputs: Value) -> list[Type]:
        return [x.type for x in inputs[: self.count]]

    def decompose(self, *inputs: Value) -> list[Value]:
        return [cast(new, old.dtype) for new, old in zip(self.rule(*inputs), inputs, strict=False)]


def in_place(rule: Rule, changed: Sequence[Value], *others: Value) -> tuple[Value, ...]:
    return Node(InPlace(rule, len(changed)), [*changed, *others]).outputs


def accumulated(total: Value, gradient: Value, is_first: Value) -> list[Value]:
    """The first term replaces the total, which may hold NaN."""
    return [where(is_first, gradient, total + gradient)]


@dataclass(frozen=True)
class AdamW:
    """The operands are the parameter, its moments, its gradient, the learning rate and `coefficients`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    def coefficients(self, step: int) -> list[float]:
        """The bias corrections for a step counted from 1."""
        return [1 - beta**step for beta in self.betas]

    def __call__(self, *operands: Value) -> list[Value]:
        parameter, average, square, *peaks, gradient, lr, first_correction, second_correction = operands
        first, second = self.betas
        average = average * first + gradient * (1 - first)
        square = square * second + gradient * gradient * (1 - second)
        peaks = [apply("maximum", peak, square) for peak in peaks]
        spread = apply("sqrt", (peaks[0] if peaks else square) / second_correction) + self.eps
        decayed = parameter * (1 - lr * self.weight_decay)
        return [decayed - average / spread * (lr / first_correction), average, square, *peaks]


@dataclass(frozen=True)
class Sgd:
    """The operands are laid out as `AdamW`'s."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def coefficients(self, step: int) -> list[float]:
        """The share of the gradient that joins the momentum. The first is not damped."""
        return [1 - self.dampening if step > 1 else 1.0]

    def __call__(self, *operands: Value) -> list[Value]:
        parameter, *moments, gradient, lr, share = operands
        gradient = gradient + parameter * self.weight_decay
        if not moments:
            return [parameter - gradient * lr]
        velocity = moments[0] * self.momentum + gradient * share
        direction = gradient + velocity * self.momentum if self.nesterov else velocity
        return [parameter - direction * lr, velocity]
