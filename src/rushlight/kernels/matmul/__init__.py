"""The routes of matrix products."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.kernels.matmul.gemm import tiled
from rushlight.kernels.matmul.gemv import few_rows, one_row
from rushlight.kernels.matmul.integers import in_integers
from rushlight.kernels.matmul.product import Product
from rushlight.kernels.matmul.registers import in_registers
from rushlight.kernels.matmul.tensor_cores import on_tensor_cores
from rushlight.kernels.task import Declined, Route, Task

# Beyond this, a thread's loop would pass the 65,535 iterations at which Debian 12's lavapipe stops.
_LONGEST_SOFTWARE_SUM = 120_000


def matmul_routes(task: Task) -> Iterator[Route | Declined]:
    product = Product.of(task)
    if not task.profile.software:
        yield one_row(product)
        yield from few_rows(product)
        yield from on_tensor_cores(product)
        yield from in_integers(product)
        yield from tiled(product)
    elif expr.upper(product.k) <= _LONGEST_SOFTWARE_SUM:
        yield from in_registers(product)
    else:
        yield Declined(product.kernel_name("gemm"), f"K is above {_LONGEST_SOFTWARE_SUM}")
