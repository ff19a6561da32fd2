"""From the op names in a `.pte` to those in the table of lowerings."""

from __future__ import annotations

from rushlight.ops import LOWERINGS

# Out-variants whose functional overload cannot be read from their name.
_IRREGULAR = {
    "aten._linalg_det.result": "aten._linalg_det",
    "aten._linalg_slogdet.sign": "aten._linalg_slogdet",
    "aten._linalg_solve_ex.result": "aten._linalg_solve_ex",
    "aten.all.all_out": "aten.all",
    "aten.all.out": "aten.all.dim",
    "aten.any.all_out": "aten.any",
    "aten.any.out": "aten.any.dim",
    "aten.arange.start_out": "aten.arange.start_step",
    "aten.bernoulli.float_out": "aten.bernoulli.p",
    "aten.div.out_mode": "aten.div.Tensor_mode",
    "aten.empty.out": "aten.empty.memory_format",
    "aten.kthvalue.values": "aten.kthvalue",
    "aten.linalg_cholesky_ex.L": "aten.linalg_cholesky_ex",
    "aten.linalg_inv_ex.inverse": "aten.linalg_inv_ex",
    "aten.log_sigmoid_forward.output": "aten.log_sigmoid_forward",
    "aten.max.dim_max": "aten.max.dim",
    "aten.max.out": "aten.max.other",
    "aten.max.unary_out": "aten.max",
    "aten.mean.dtype_out": "aten.mean",
    "aten.mean.out": "aten.mean.dim",
    "aten.median.dim_values": "aten.median.dim",
    "aten.min.dim_min": "aten.min.dim",
    "aten.min.out": "aten.min.other",
    "aten.min.unary_out": "aten.min",
    "aten.mode.values": "aten.mode",
    "aten.prod.int_out": "aten.prod.dim_int",
    "aten.sort.values": "aten.sort",
    "aten.sort.values_stable": "aten.sort.stable",
    "aten.std.out": "aten.std.dim",
    "aten.sum.IntList_out": "aten.sum.dim_IntList",
    "aten.topk.values": "aten.topk",
    "aten.var.out": "aten.var.dim",
    "aten.xlogy.OutTensor": "aten.xlogy.Tensor",
}


def delegated_name(serialized: str) -> str:
    return serialized.removesuffix(".default")


def outer_name(serialized: str) -> tuple[str, bool]:
    """An outer op's functional name, and whether the call passes its results as `out` arguments too."""
    name = serialized.replace("::", ".").removesuffix(".").removesuffix(".default")
    if name in _IRREGULAR:
        return _IRREGULAR[name], True
    if name.endswith(".grad_input"):
        return name.removesuffix(".grad_input"), True
    if name.endswith(".out"):
        base = name.removesuffix(".out")
        return f"{base}.Tensor" if base not in LOWERINGS and f"{base}.Tensor" in LOWERINGS else base, True
    if name.startswith("quantized_decomposed."):  # Only their out-variants have the capital.
        name = name.replace(".Tensor_out", ".tensor_out")
    return name.removesuffix("_out"), name.endswith("_out")
