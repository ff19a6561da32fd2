"""From graphs to a plan: pass order, fusion, route choice and memory planning."""

from rushlight.compiler.assemble import compile_graphs
from rushlight.compiler.optimize import optimize
