"""The manifest: exported cases as plain data, which replay without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rushlight.core.dtypes import Array
from rushlight.testing.inputs import Formula


@dataclass(frozen=True)
class Expectation:
    """One call, and what must come of it."""

    inputs: Sequence[Formula | Array]
    outputs: Mapping[str, Array]
    """In order, by label."""
    routes: Sequence[str] = ()
    software_routes: Sequence[str] = ()
    dispatches: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Script:
    """The calls to make on one loaded program, in order."""

    calls: Sequence[Expectation]
    atol: float
    rtol: float
    load_options: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
