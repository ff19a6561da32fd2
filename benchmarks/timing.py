"""Wall-clock samples, taken alike for every runtime."""

import time
from collections.abc import Callable

_FEWEST = 5


def warmed_samples(work: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call over about this long, after as long again of warming."""

    def sample() -> list[float]:
        samples: list[float] = []
        while len(samples) < _FEWEST or sum(samples) < seconds:
            started = time.perf_counter()
            work()
            samples.append(time.perf_counter() - started)
        return samples

    sample()
    return sample()
