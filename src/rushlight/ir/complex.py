"""Complex tensors, as real and imaginary parts. See `leaves.Complex`."""

from __future__ import annotations

from rushlight.core.dtypes import DType
from rushlight.ir.elementwise import widen
from rushlight.ir.graph import Operand, Value
from rushlight.ir.leaves import Complex, full
from rushlight.ir.movement import Concat, concat
from rushlight.ir.views import broadcast_shapes, broadcast_to, select, unsqueeze


def join(real: Operand, imaginary: Operand) -> Value:
    both = widen(real), widen(imaginary)
    shape = broadcast_shapes(*(part.shape for part in both))
    return Complex(DType.C64)(concat([unsqueeze(broadcast_to(part, shape), -1) for part in both], -1))


def parts(z: Operand | complex) -> tuple[Value, Value]:
    """The real and imaginary parts of any tensor or number, as f32."""
    if isinstance(z, complex):
        return widen(z.real), widen(z.imag)
    if not (isinstance(z, Value) and z.dtype.is_complex):
        real = widen(z)
        return real, full(real.shape, 0, DType.F32)
    [pairs] = z.inputs
    # What `join` was given is handed back, so that a chain of complex ops fuses.
    is_joined = pairs.op == Concat(z.rank) and len(pairs.inputs) == 2 and pairs.inputs[0].shape[-1] == 1
    real, imaginary = (select(pairs.inputs[i], -1, 0) if is_joined else select(pairs, -1, i) for i in (0, 1))
    return widen(real), widen(imaginary)
