"""Declarative op tests. CONTRIBUTING.md shows how to write one; `python -m rushlight.testing` runs them."""

from rushlight.testing.cases import Call, Case, suite
from rushlight.testing.inputs import Dim, booleans, integers, ramp, randn, uniform, values

__all__ = ["Call", "Case", "Dim", "booleans", "integers", "ramp", "randn", "suite", "uniform", "values"]
