"""The end of a decoder's graph: from logits to the next tokens, without leaving the device.

Penalties, biases and masks are computed inside the kernel that first reads the logits, so they cost no
dispatch, and zeros turn them off.
"""

from __future__ import annotations

import math
from dataclasses import replace

from rushlight import ir
from rushlight.core import expr
from rushlight.core.batch import ALTERNATIVES, SAMPLER_INPUTS, Settings
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ir.graph import Source, substitute
from rushlight.ir.leaves import Input
from rushlight.ir.sampling import Likeliest, Sample


def with_sampler(graph: ir.Graph) -> ir.Graph:
    """Adds `SAMPLER_INPUTS` to a graph whose first input is tokens and whose output is `[R, V]`."""
    [logits], first = graph.outputs, len(graph.inputs)
    (rows, vocabulary), lanes = logits.shape, expr.upper(logits.shape[0])
    types = {
        "previous": ((lanes,), DType.I32),
        "settings": ((rows, len(Settings._fields)), DType.F32),
        "lanes": ((rows,), DType.I32),
        "history": ((lanes, vocabulary), DType.I32),
        "bias": ((lanes, vocabulary), DType.F32),
        "forbidden": ((lanes, expr.ceildiv(vocabulary, 32)), DType.I32),
        "draws": ((1,), DType.I32),
    }
    added = {name: Input(first + place, *types[name])() for place, name in enumerate(SAMPLER_INPUTS)}
    draws = expr.symbol("draws", 0, 1)
    symbols = {
        **graph.symbols,
        **dict.fromkeys(expr.symbols(draws), Source(first + SAMPLER_INPUTS.index("draws"), element=0)),
    }

    tokens = Sample(draws)(_scores(logits, added), added["settings"])
    counts = ir.reshape(added["history"], [-1])
    places = added["lanes"] * vocabulary + ir.apply("maximum", ir.cast(tokens, DType.I32), 0)
    raised = ir.take(counts, places, checked=False) + 2
    history = ir.scatter(added["history"], (1, counts.numel, 1), places, raised)
    outputs = (logits, tokens, history, Likeliest(ALTERNATIVES)(logits, tokens))

    # The new input must differ from the old, or `substitute` would replace it within its own replacement.
    stand_in = graph.inputs[0]
    given = Input(-1, stand_in.shape, stand_in.dtype)()
    row = ir.apply("maximum", -1 - ir.cast(given, DType.I32), 0)
    sampled = ir.apply("maximum", ir.take(added["previous"], row, checked=False), 0)
    inputs = (given, *graph.inputs[1:], *added.values())
    extended = replace(graph, inputs=inputs, outputs=outputs, symbols=symbols, literals={})
    return substitute(extended, {stand_in: ir.where(given < 0, ir.cast(sampled, given.dtype), given)})


def _scores(logits: Value, inputs: dict[str, Value]) -> Value:
    """The repetition penalty is Transformers', and the other two and the bias are OpenAI's."""
    ids = ir.iota(logits.shape[1])

    def setting(name: str) -> Value:
        return ir.narrow(inputs["settings"], 1, Settings._fields.index(name), 1)

    def of_lane(name: str, columns: Value) -> Value:
        places = ir.unsqueeze(inputs["lanes"], 1) * inputs[name].shape[1] + columns
        return ir.take(ir.reshape(inputs[name], [-1]), places, checked=False)

    history, penalty = of_lane("history", ids), setting("repetition_penalty")
    scores = ir.where(history > 0, ir.where(logits < 0, logits * penalty, logits / penalty), logits)
    times = ir.cast(ir.apply("shift_right", history, 1), DType.F32)
    is_present = ir.apply("minimum", times, 1)
    scores -= times * setting("frequency_penalty") + is_present * setting("presence_penalty")
    word = of_lane("forbidden", ir.apply("shift_right", ids, 5))
    is_forbidden = (ir.apply("shift_right", word, ids & 31) & 1) > 0
    return ir.where(is_forbidden, -math.inf, scores + of_lane("bias", ids))
