"""The intermediate representation, and the functions that build it."""

from rushlight.ir.attention import attention, cached_attention, per_channel, rope
from rushlight.ir.elementwise import apply, cast, result_type, where, widen
from rushlight.ir.graph import Graph, Number, Operand, Value
from rushlight.ir.leaves import Constant, State, constant, full, iota
from rushlight.ir.matmul import activate, dequantize, dequantize_planes, gelu_tanh, linear, matmul, silu
from rushlight.ir.movement import (
    checked_index,
    concat,
    coordinate,
    overwrite,
    pad,
    positions,
    take,
    take_along,
    write,
)
from rushlight.ir.reductions import mean, norm, reduce, softmax
from rushlight.ir.sequences import argsort, scan, scatter
from rushlight.ir.tracing import Trace, host_element, require_equal, require_le, trace
from rushlight.ir.views import (
    as_rows,
    axis_of,
    broadcast_shapes,
    broadcast_to,
    flip,
    move_axis,
    narrow,
    permute,
    reshape,
    select,
    strided,
    transpose,
    unsqueeze,
)
