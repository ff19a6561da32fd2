"""Which routes each primitive has, and what the scheduler must know of their kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rushlight.core import expr
from rushlight.ir.attention import AppendHeads, Attention
from rushlight.ir.attention_gradients import AttentionGradient, LogTotals
from rushlight.ir.experts import GroupedLinear, RouteTokens
from rushlight.ir.fourier import Butterflies
from rushlight.ir.gradients import After
from rushlight.ir.graph import Primitive
from rushlight.ir.linalg import Eliminate, Substitute
from rushlight.ir.matmul import Linear, Matmul
from rushlight.ir.movement import Copy, Write
from rushlight.ir.optimizers import InPlace
from rushlight.ir.paged_attention import AppendAndAttend, PagedAttention
from rushlight.ir.quantization import RoundRows
from rushlight.ir.recurrent import GatedDeltaRule, ShortConvolution
from rushlight.ir.reductions import Norm, Reduce, Softmax
from rushlight.ir.sampling import Likeliest, Sample
from rushlight.ir.sequences import Scan, Scatter, Sort
from rushlight.kernels.attention import append_and_attend_routes, attention_routes
from rushlight.kernels.attention.append import append_routes
from rushlight.kernels.attention_gradients import attention_gradient_routes
from rushlight.kernels.copy import copy_routes, write_routes
from rushlight.kernels.experts import routing_routes
from rushlight.kernels.fourier import butterfly_routes
from rushlight.kernels.in_place import in_place_routes
from rushlight.kernels.linalg import eliminate_routes, substitute_routes
from rushlight.kernels.matmul import matmul_routes
from rushlight.kernels.recurrent import convolution_routes, delta_routes
from rushlight.kernels.rows import reduce_routes, rescale_routes
from rushlight.kernels.sampling import likeliest_routes, sample_routes
from rushlight.kernels.sequences import scan_routes, scatter_routes, sort_routes
from rushlight.kernels.task import Declined, Route, Task


@dataclass(frozen=True)
class Family:
    routes: Callable[[Task], Iterable[Route | Declined]]
    """Best first."""
    rereads: int = 0
    """How many leading operands the kernels read many times over, so that computing them inline is waste."""
    spare_bindings: int = 0
    """Bindings that a dispatch may need beyond its operands and results, for scratch or faults."""


FAMILIES: dict[type[Primitive], Family] = {
    Copy: Family(copy_routes),
    Write: Family(write_routes, spare_bindings=1),
    After: Family(copy_routes),
    InPlace: Family(in_place_routes),
    Reduce: Family(reduce_routes, spare_bindings=1),
    Scan: Family(scan_routes, spare_bindings=1),
    Sort: Family(sort_routes, rereads=1, spare_bindings=2),
    Scatter: Family(scatter_routes, spare_bindings=2),
    Butterflies: Family(butterfly_routes),
    Eliminate: Family(eliminate_routes),
    Substitute: Family(substitute_routes, rereads=1),
    Sample: Family(sample_routes, spare_bindings=1),  # Its first dispatch does not bind the result.
    Likeliest: Family(likeliest_routes, spare_bindings=1),
    Softmax: Family(rescale_routes),
    Norm: Family(rescale_routes),
    RoundRows: Family(rescale_routes),
    Matmul: Family(matmul_routes, rereads=2, spare_bindings=1),
    Linear: Family(matmul_routes, rereads=3, spare_bindings=1),
    GroupedLinear: Family(matmul_routes, spare_bindings=1),
    RouteTokens: Family(routing_routes, spare_bindings=1),
    Attention: Family(attention_routes, rereads=3),
    LogTotals: Family(attention_gradient_routes, rereads=3),
    AttentionGradient: Family(attention_gradient_routes, rereads=7),
    PagedAttention: Family(attention_routes),
    AppendAndAttend: Family(append_and_attend_routes, spare_bindings=1),
    AppendHeads: Family(append_routes, spare_bindings=1),
    ShortConvolution: Family(convolution_routes),
    GatedDeltaRule: Family(delta_routes),
}


def choose_routes(task: Task) -> tuple[list[Route], list[Declined]]:
    """The routes that some call could take, ending in one that always applies; or none at all."""
    routes: list[Route] = []
    declined: list[Declined] = []
    family = FAMILIES.get(type(task.node.op))
    for route in family.routes(task) if family else ():
        if isinstance(route, Declined):
            declined.append(route)
        elif expr.upper(route.when) < 0:
            declined.append(Declined(route.name, "no size within the bounds suits it"))
        else:
            routes.append(route)
            if expr.provably_le(0, route.when):
                return routes, declined
    return [], declined
