"""Arithmetic on constants, such as a batch norm's factors, is done once as they are uploaded."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.elementwise import Map, is_widening
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant, Fill, as_number, constant, full
from rushlight.ir.movement import Concat, Pad
from rushlight.ir.reference import computed
from rushlight.ir.views import View

# The host works in float64, so larger tensors would take too much of its memory.
_MOST_ELEMENTS = 1 << 24
# A result up to this size is kept even if it takes more room on the device than what it is made of.
_SPARE_BITS = 8 << 18
# The host's work, in elements, stays in proportion to the model's size. The rest is left to the device.
_ALLOWED_PER_ELEMENT = 32
_ALLOWED_PER_NODE = 8000
_WORK_PER_NODE = 1000


@dataclass(frozen=True)
class _Recipe:
    """How a value is made from constants."""

    key: str
    sources: frozenset[Value]
    work: int
    """What computing it from its sources costs."""


def fold_constants(graph: Graph) -> Graph:
    graph = _fold_numbers(graph)
    uses = graph.use_counts()
    recipes: dict[Value, _Recipe] = {}
    replacements: dict[Value, Value] = {}
    allowance = sum(_allowance(node.outputs[0]) for node in graph.nodes())
    for value in (node.outputs[0] for node in graph.nodes()):
        if not _is_foldable(value) or any(x not in recipes for x in value.inputs):
            continue
        parts = [recipes[x] for x in value.inputs]
        work = _WORK_PER_NODE + expr.upper(value.numel) + sum(part.work for part in parts)
        if work > allowance:
            continue
        key = hashlib.sha256(repr((value.op, [part.key for part in parts])).encode()).hexdigest()
        own = [value] if isinstance(value.op, Constant) else []
        sources = frozenset(own).union(*(part.sources for part in parts))
        fits = _bits(value) <= sum(_bits(x) for x in sources if uses[x] == 1)
        if isinstance(value.op, View):  # Reordered, a convolution's weight is read in wide loads.
            is_gain = fits and not value.op.is_dense and value.numel == value.inputs[0].numel
        elif not value.inputs or is_widening(value):
            is_gain = False
        elif not (is_gain := fits or _bits(value) <= _SPARE_BITS):
            continue
        recipes[value] = _Recipe(key, sources, work)
        if is_gain and sources:
            allowance -= work
            shape = tuple(map(expr.upper, value.shape))
            folded = Constant(key, shape, value.dtype, partial(computed, value))()
            replacements[value] = constant(computed(value)) if value.numel == 1 else folded
    return substitute(graph, replacements)


def is_static(value: Value) -> bool:
    """Whether neither its shape nor a setting of its op depends on a dynamic size."""
    settings = (value.shape, *vars(value.op).values())
    sizes = (size for item in settings for size in (item if isinstance(item, tuple) else [item]))
    return not any(isinstance(size, expr.Expr) for size in sizes)


def _fold_numbers(graph: Graph) -> Graph:
    """Float arithmetic on tensors that are one number throughout, whatever their shape."""
    numbers: dict[Value, Value] = {}
    for value in (node.outputs[0] for node in graph.nodes()):
        if isinstance(value.op, Map) and value.dtype is DType.F32:
            known = [(as_number(numbers.get(x, x)), x.dtype) for x in value.inputs]
            scalars = [full((), number, dtype) for number, dtype in known if number is not None]
            if len(scalars) == len(known):
                numbers[value] = full(value.shape, computed(value.op(*scalars)).item(), value.dtype)
    return substitute(graph, numbers)


def _is_foldable(value: Value) -> bool:
    if isinstance(value.op, Map):  # What can fail should do so on the call.
        is_plain = not value.dtype.is_integer and value.op.name != "asserted"
    else:
        is_plain = isinstance(value.op, Constant | Fill | View | Pad | Concat) and value.dtype is not DType.I4
    return is_plain and is_static(value) and expr.upper(value.numel) <= _MOST_ELEMENTS


def _allowance(value: Value) -> int:
    stored = expr.upper(value.numel) if isinstance(value.op, Constant) else 0
    return _ALLOWED_PER_NODE + _ALLOWED_PER_ELEMENT * stored


def _bits(value: Value) -> int:
    return expr.upper(value.numel) * (32 if value.dtype is DType.BOOL else value.dtype.bits)
