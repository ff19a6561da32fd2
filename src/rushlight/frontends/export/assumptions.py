"""Two things that `torch.export` assumes without recording, each tested by running the module.

It assumes that a call leaves nothing behind but in buffers, and that no dynamic size is 1. Most modules that
assign an attribute, or ask whether a size is 1, give the same results either way. So neither is refused on
sight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from rushlight.core.accuracy import relative_error
from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.eager import Eager, run_graph
from rushlight.frontends.export.symbols import Symbols
from rushlight.frontends.export.tensors import user_inputs

# A decomposition may round differently, in half precision too. A size that was baked in does far more.
_SIZE_TOLERANCE = 0.05
_STATE_TOLERANCE = 1e-6


def refuse_hidden_state(eager: Eager, examples: Any, attributes: Sequence[str]) -> None:
    """Refuse a module whose result depends on an earlier call through the `attributes` that it assigns."""
    other = _disturbed(examples)
    try:
        first = eager.run(other)
    except Exception:  # The module takes only some values, so there is nothing to compare.
        return
    try:
        is_alike = _agree(first, eager.run(other, after=_disturbed(other)), _STATE_TOLERANCE)
    except Exception:
        is_alike = False
    if not is_alike:
        raise UnsupportedError(
            f"the module carries {', '.join(attributes[:5])} from one call to the next, which an export "
            "cannot follow; keep that in a tensor, and register it with register_buffer"
        )


def sizes_that_cannot_be_one(eager: Eager, program: ExportedProgram, examples: Any) -> frozenset[Any]:
    """The symbols at whose value 1 a functional program parts from its module."""
    given = program.call_spec.in_spec.flatten_up_to(_disturbed(examples))
    fakes = [node.meta.get("val") for node in user_inputs(program)]
    sizes = [size for fake in fakes for size in getattr(fake, "shape", ()) if not isinstance(size, int)]
    symbols = Symbols(program.range_constraints)
    candidates = {
        symbol
        for size in sizes
        for symbol in size.node.expr.free_symbols
        if size.node.expr.free_symbols == {symbol} and size.node.expr.subs(symbol, 1) >= symbols.least(size)
    }

    def parts(leaves: Sequence[Any]) -> bool:
        inputs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        try:
            expected = eager.run(inputs)
        except Exception:  # Cutting the examples short can spoil them, as it does indices.
            return False
        try:
            return not _agree(run_graph(program, inputs), expected, _SIZE_TOLERANCE)
        except Exception:
            return True

    found = [s for s in candidates if parts([_at_one(s, *pair) for pair in zip(given, fakes, strict=True)])]
    return frozenset(found if found and not parts(given) else ())


def _at_one(symbol: Any, example: Any, fake: Any) -> Any:
    """An example, cut down to the shape that it has where a symbol is 1."""
    for axis, size in enumerate(getattr(fake, "shape", ())):
        if not isinstance(size, int) and size.node.expr.free_symbols == {symbol}:
            example = example.narrow_copy(axis, 0, max(0, int(size.node.expr.subs(symbol, 1))))
    return example


def _disturbed(examples: Any) -> Any:
    """Examples are often zeros or ones, on which different formulas agree."""
    generator = torch.Generator().manual_seed(0)

    def disturb(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x

    return pytree.tree_map_only(torch.Tensor, disturb, examples)


def _agree(actual: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    return len(actual) == len(expected) and all(
        relative_error(a, b) <= tolerance for a, b in zip(actual, expected, strict=True)
    )
