"""The norm and the activation of the BERT era, which Whisper shares."""

from __future__ import annotations

import math

from rushlight import ir
from rushlight.core import expr
from rushlight.ir import Value
from rushlight.nn.weights import Weights


def layer_norm(w: Weights, x: Value, eps: float) -> Value:
    width = expr.upper(x.shape[-1])
    return ir.norm(x, w.array("weight", width), eps, center=True) + w.array("bias", width)


def gelu(x: Value) -> Value:
    return 0.5 * x * (1.0 + ir.apply("erf", x * math.sqrt(0.5)))
