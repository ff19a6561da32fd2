"""How the next token is chosen."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from numbers import Integral, Real

from rushlight.core.batch import Settings
from rushlight.core.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """The settings apply in this order, as in Transformers. The defaults choose greedily."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    """0 or -1 for all."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("temperature", self.temperature, 0, 10**6)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64, whole=True)

    @property
    def is_greedy(self) -> bool:
        # Below this temperature, a difference in the last bit of two logits already decides.
        return self.temperature < 1e-7 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1

    @property
    def has_penalty(self) -> bool:
        """Whether the device must know which tokens have been seen."""
        return self.repetition_penalty != 1

    def seeds(self) -> tuple[int, int]:
        """A draw's noise comes from these and its position, so they serve a whole generation."""
        generator = random.Random(None if self.seed is None else int(self.seed) % 2**64)
        return generator.getrandbits(24), generator.getrandbits(24)

    def settings(self, seeds: tuple[int, int], position: int) -> Settings:
        if self.is_greedy:
            return Settings(self.repetition_penalty, 1.0, 0, 1.0, 0.0, 0, *seeds, position)
        cuts = min(max(self.top_k, 0), 1 << 24), self.top_p, self.min_p
        return Settings(self.repetition_penalty, self.temperature, *cuts, 1, *seeds, position)


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be {'an integer' if whole else 'a number'} {span}, not {value!r}")
