"""A matrix product as its kernels see it, whether it came from `Matmul`, `Linear` or `GroupedLinear`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Shape, Size
from rushlight.ir.elementwise import cast, is_map
from rushlight.ir.experts import GroupedLinear, count_of_experts
from rushlight.ir.graph import Value
from rushlight.ir.matmul import Dequantize, Linear
from rushlight.ir.quantization import RoundRows
from rushlight.ir.reductions import Norm
from rushlight.ir.views import layout, narrow, reshape, select, unreshaped, unsqueeze
from rushlight.kernels import rows, scalars
from rushlight.kernels.blocks import Blocks
from rushlight.kernels.builder import Kernel
from rushlight.kernels.matmul.grouped import GroupedKernel
from rushlight.kernels.task import Launch, Stored, Task, at_most
from rushlight.plan.storage import Storage


@dataclass(frozen=True)
class Product:
    """`a [B, M, K]` times the rows of `b [B, N, K]`. If `gated`, B is 1 and `b` is `[2, N, K]`."""

    task: Task
    a: Value
    b: Value
    gated: bool = False
    gain: Value | None = None
    """Set if `a` is still to go through an RMS norm."""
    eps: float = 0.0
    round_eps: float | None = None
    """Set if `a` is then to be rounded to int8 codes."""
    experts: int | None = None
    """Set if the rows of `a` are sorted among this many experts, and `b` has matrices for each."""

    @staticmethod
    def of(task: Task) -> Product:
        op = task.node.op
        if isinstance(op, GroupedLinear):
            x, weight, groups = task.node.inputs
            b = reshape(cast(weight, DType.F32), (len(op.experts) * op.halves, -1, x.shape[1]))
            return Product(task, unsqueeze(x, 0), b, op.gated, experts=count_of_experts(groups, x.shape[0]))
        if not isinstance(op, Linear):
            a, b = (cast(x, DType.F32) for x in task.node.inputs)
            return Product(task, a, b)
        x, weight, *gain = task.node.inputs
        n, halves = task.node.outputs[0].shape[1], 2 if op.gated else 1
        a, b = unsqueeze(cast(x, DType.F32), 0), reshape(cast(weight, DType.F32), (halves, n, x.shape[1]))
        return Product(task, a, b, op.gated, gain[0] if gain else None, op.norm_eps or 0.0, op.round_eps)

    @property
    def batch(self) -> Size:
        return self.a.shape[0]

    @property
    def m(self) -> Size:
        return self.a.shape[1]

    @property
    def n(self) -> Size:
        return self.b.shape[1]

    @property
    def k(self) -> Size:
        return self.a.shape[2]

    @property
    def shape(self) -> Shape:
        return self.batch, self.m, self.n

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def most_weight_rows(self) -> int:
        """Of b at its largest, with both halves of a gated product."""
        return expr.upper(self.n) * self.halves

    @property
    def activation(self) -> str | None:
        op = self.task.node.op
        return op.activation if isinstance(op, Linear | GroupedLinear) else None

    @property
    def flops(self) -> Size:
        return 2 * self.halves * expr.product(self.shape) * self.k

    @property
    def eps_literal(self) -> str | None:
        return None if self.gain is None else scalars.literal(self.eps, DType.F32)

    @property
    def quantized(self) -> Value | None:
        """The `Dequantize` that `b` is, if it is one."""
        weight = unreshaped(self.b)
        return weight if isinstance(weight.op, Dequantize) and weight.shape[1] == self.k else None

    @property
    def has_quantized_weight(self) -> bool:
        """Also if `b` is a quantised matrix transposed, as in the gradient of a layer's input."""
        return isinstance(layout(self.b)[0].op, Dequantize)

    @property
    def blocks(self) -> Blocks | None:
        return None if self.quantized is None else Blocks.of(self.quantized)

    @property
    def weight_bits(self) -> int:
        """About how many bits a weight takes, without its scale."""
        if self.blocks:
            return sum(plane.words for plane in self.blocks.format.planes)
        return self.weight_storage.bits

    @property
    def weight_storage(self) -> Storage:
        weight = self.b
        while weight.inputs:
            weight = weight.inputs[0]
        return weight.op.storage if isinstance(weight.op, Stored) else Storage.F32

    @property
    def is_half(self) -> bool:
        """Whether both operands are f16 already, so that tensor cores round nothing."""
        as_given = self.gain is None and self.round_eps is None
        return as_given and all(x.dtype is DType.F16 for x in self.task.node.inputs[:2])

    def kernel_name(self, algorithm: str) -> str:
        weights = self.blocks.format.name if self.blocks else self.weight_storage.replace("float", "f")
        return f"{weights}_{algorithm}"

    def kernel(self, name: str, rows: int) -> Kernel:
        """For a template whose workgroups take this many rows of `a`."""
        return GroupedKernel(name, self.task, rows) if self.experts else Kernel(name, self.task)

    def tiles(self, rows: int, weight_rows: int) -> tuple[Size, Size]:
        """How many tiles cover the result, or an expert's band of it, down and across.

        A gated tile takes its rows from both halves.
        """
        return 1 if self.experts else expr.ceildiv(self.m, rows), expr.ceildiv(
            self.n, weight_rows // self.halves
        )

    def has_rows_at_most(self, most: int) -> Size:
        """A route's condition. With experts, it is on their average."""
        return at_most(self.m, most * (self.experts or 1))

    def fills(self, groups: int, rows: int, weight_rows: int) -> Size:
        """A route's condition: there are `groups` such tiles, and an average expert fills half of one."""
        down, across = expr.ceildiv(self.m, rows), self.tiles(rows, weight_rows)[1]
        enough = at_most(groups, self.batch * down * across)
        return expr.minimum(enough, at_most(rows * self.experts, 2 * self.m)) if self.experts else enough

    def runs_along_k(self, operand: Value) -> bool:
        """Whether to load an operand along K, or else along its rows, which then lie side by side."""
        base, view = layout(operand)
        while is_map(base, "cast") and view.is_dense and base.shape == view.shape:
            base, view = layout(base.inputs[0])
        return view.strides[1] != 1 or self.experts is not None

    def wastes_half(self, rows: int, weight_rows: int) -> bool:
        return 2 * expr.upper(self.m) <= rows or 2 * self.most_weight_rows <= weight_rows

    def prepared(self) -> tuple[list[Launch], Product]:
        """Dispatches for the norm and the rounding, where there are any, and the product that remains."""
        launches, x = [], select(self.a, 0, 0) if self.batch == 1 else self.a
        if self.gain is not None:
            task, x = self.task.staged(Norm(self.eps, center=False)(x, self.gain), "normed")
            launches.append(rows.rescale(task))
        if self.round_eps is not None:
            task, x = self.task.staged(RoundRows(self.round_eps)(x), "rounded")
            launches.append(rows.rescale(task))
        return launches, replace(self, a=reshape(x, self.a.shape), gain=None, round_eps=None)

    def rounded_inline(self, kernel: Kernel) -> tuple[dict[str, str | None] | None, Product]:
        """For a single row: what `rounded_row.wgsl` needs, if it is needed, and the product that remains."""
        if self.round_eps is None:
            return None, self
        kernel.reader("load_row", reshape(narrow(self.a, 1, 0, 1), (self.k,)), run=4, tile=(None,))
        if self.gain is not None:
            kernel.reader("load_row_gain", self.gain, run=4, tile=(None,))
        constants = {"norm_eps": self.eps_literal, "least_scale": scalars.literal(self.round_eps, DType.F32)}
        return constants, replace(self, gain=None, round_eps=None)
