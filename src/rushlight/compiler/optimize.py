"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rushlight.core.dtypes import DType
from rushlight.ir.control import with_bodies_rewritten
from rushlight.ir.graph import Graph, Node, merge_equal_nodes
from rushlight.kernels.registry import choose_routes
from rushlight.kernels.task import Task
from rushlight.passes.block_channels import block_channels
from rushlight.passes.compose_views import compose_views
from rushlight.passes.compress_weights import compress_weights
from rushlight.passes.decompose import decompose
from rushlight.passes.fold_constants import fold_constants
from rushlight.passes.fuse_append import fuse_append
from rushlight.passes.fuse_heads import fuse_heads
from rushlight.passes.fuse_norms import fuse_norms
from rushlight.passes.fuse_rounding import fuse_rounding
from rushlight.passes.fuse_swiglu import fuse_swiglu
from rushlight.passes.halve_products import halve_products
from rushlight.passes.keep_weights_narrow import keep_weights_narrow
from rushlight.passes.merge_linears import merge_linears
from rushlight.passes.narrow_rows import narrow_rows
from rushlight.passes.recognize_attention import recognize_attention
from rushlight.passes.recognize_norms import recognize_norms
from rushlight.passes.recognize_paired_rope import recognize_paired_rope
from rushlight.passes.recognize_rope import recognize_rope
from rushlight.passes.relayout_weights import relayout_weights
from rushlight.passes.simplify_attention import simplify_attention
from rushlight.passes.split_weights import split_weights
from rushlight.passes.take_rows_early import take_rows_early
from rushlight.plan.profile import Profile


def optimize(
    graph: Graph,
    profile: Profile,
    *,
    half_precision: bool = False,
    fuse: bool = True,
    weights: DType | None = None,
) -> Graph:
    """A graph in which every node is inlined or has a kernel. Without `fuse`, it is the plain lowering."""

    def has_kernel(node: Node) -> bool:
        return bool(choose_routes(Task(node, node.outputs, (), profile, {}))[0])

    recognitions = [
        fold_constants,
        recognize_norms,
        recognize_rope,
        recognize_paired_rope,
        recognize_attention,
        simplify_attention,
        compose_views,
    ]
    fusions: list[Callable[[Graph], Graph]] = [
        narrow_rows,
        take_rows_early,
        partial(fuse_swiglu, binding_bytes=profile.binding_bytes),
        partial(merge_linears, binding_bytes=profile.binding_bytes),
        compose_views,
        fuse_rounding,
        fuse_norms,
        partial(fuse_heads, storage_buffers=profile.storage_buffers),
        fuse_append,
    ]
    passes: list[Callable[[Graph], Graph]] = [
        merge_equal_nodes,  # The patterns rely on it.
        keep_weights_narrow,
        relayout_weights,
        *(recognitions if fuse else []),
        *([partial(compress_weights, dtype=weights)] if weights else []),
        *(fusions if fuse else []),
        partial(split_weights, binding_bytes=profile.binding_bytes),
        *([partial(block_channels, half_precision=half_precision)] if fuse and profile.matrix_size else []),
        *([halve_products] if half_precision else []),
        partial(decompose, has_kernel=has_kernel),
    ]
    for rewrite in passes:
        graph = rewrite(graph)
    in_body = partial(optimize, profile=profile, half_precision=half_precision, fuse=fuse, weights=weights)
    return with_bodies_rewritten(graph, in_body)
