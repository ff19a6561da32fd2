"""How the next token is chosen."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real

from rushlight.core.batch import Settings
from rushlight.llm.limits import MOST_BIASES, OptionError

SUPPRESSED = -1e30
"""The bias that rules a token out. A GPU need not add infinities correctly."""


@dataclass(frozen=True)
class Sampling:
    """The settings apply in this order. The defaults choose greedily."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppressed: frozenset[int] = frozenset()
    """The tokens that the model's own settings rule out."""
    temperature: float = 0.0
    top_k: int = 0
    """0 or -1 for all."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("temperature", self.temperature, 0, 10**6)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64, whole=True)

    @cached_property
    def is_greedy(self) -> bool:
        # Below this temperature, a difference in the last bit of two logits already decides.
        return self.temperature < 1e-7 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1

    @cached_property
    def has_penalty(self) -> bool:
        """Whether the device must know which tokens have been seen."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def seeds(self) -> tuple[int, int]:
        """A draw's noise comes from these and its position, so they serve a whole generation."""
        if self.is_greedy:
            return 0, 0
        generator = random.Random(None if self.seed is None else int(self.seed) % 2**64)
        return generator.getrandbits(24), generator.getrandbits(24)

    def settings(self, seeds: tuple[int, int], position: int) -> Settings:
        """A greedy row's never change, so they need not be uploaded for each step."""
        penalties = self.presence_penalty, self.frequency_penalty
        if self.is_greedy:
            return Settings(self.repetition_penalty, 1.0, 0, 1.0, 0.0, 0, 0, 0, 0, *penalties)
        cuts = min(max(self.top_k, 0), 1 << 24), self.top_p, self.min_p
        return Settings(self.repetition_penalty, self.temperature, *cuts, 1, *seeds, position, *penalties)


def read_logit_bias(given: object) -> dict[int, float]:
    """JSON's keys are strings, so an id may be one."""
    if not isinstance(given, Mapping) or len(given) > MOST_BIASES:
        raise OptionError("logit_bias", f"must be a dict from token ids to numbers, at most {MOST_BIASES:,}")
    for token, bias in given.items():
        if not isinstance(token, str | Integral) or not re.fullmatch("[0-9]{1,9}", str(token)):
            raise OptionError("logit_bias", f"must have token ids as its keys, not {token!r:.40}")
        check_number("logit_bias", bias, -100, 100)
    return {int(token): float(bias) for token, bias in given.items()}


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise OptionError(name, f"must be {'an integer' if whole else 'a number'} {span}, not {value!r}")


GREEDY = Sampling()
