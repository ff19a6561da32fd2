"""Integer programs with known results, which the native executor and the player must both give."""

import json
from pathlib import Path

from rushlight.core.dtypes import DType
from rushlight.plan import schema
from rushlight.plan.integers import Instruction
from rushlight.plan.profile import BASELINE
from rushlight.plan.storage import Storage

VECTORS = json.loads((Path(__file__).parents[1] / "bundles" / "integers.json").read_text())


def reporting_plan() -> schema.Plan:
    """A method for each vector. It takes the symbols, and refuses the call with `=result;` as its message."""
    methods = {}
    for vector in VECTORS:
        count = len(vector["symbols"])
        result = count + len(vector["program"]) - 1
        program = [*vector["program"], ("const", count, 0), ("const", -(2**52), 0)]
        methods[vector["name"]] = schema.Method(
            symbols=tuple(schema.Symbol(0, None, at, -(2**31), 2**31 - 1) for at in range(count)),
            program=tuple(Instruction(*instruction) for instruction in program),
            guards=(schema.Guard(result, result + 2, "={left};"),),
            inputs=(schema.Port(DType.I64, Storage.I32, (result + 1,), (count,), 0),),
            outputs=(),
            dispatches=(),
            steps=(),
            fault=None,
        )
    return schema.Plan(BASELINE, (schema.Buffer(schema.Role.INPUT, 16),), (), methods)
