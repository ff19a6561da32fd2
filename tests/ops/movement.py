"""Creation, views, joins, padding and arithmetic on sizes."""

import math

import torch
import torch.nn.functional as F

from rushlight.testing import Call, Case, Dim, integers, randn, suite, values

aten = torch.ops.aten
ROWS, COLUMNS = Dim("rows", max=6), Dim("columns", max=9)


@suite()
def creation():
    def filled(x):
        rows = x.shape[0]
        return {
            "full": torch.full((rows, 2), 2.5),
            "size": torch.full((2,), rows),
            "zeros": aten.zeros([rows], dtype=torch.int32),
            "ones": aten.ones([3, rows], dtype=torch.bool),
            "full_like": torch.full_like(x, -math.inf),
            "zeros_like": torch.zeros_like(x),
            "ones_like": torch.ones_like(x, dtype=torch.int64),
            "scalar": torch.scalar_tensor(7) * x,
            "filled": aten.fill(x, 4),
            "count": torch.arange(rows),
            "down": torch.arange(rows, -3, -2),
            "fractions": torch.arange(0.1, 1.0, 0.2),
        }

    for via in ("vulkan", "compile"):
        yield Case(via, filled, [randn(ROWS, 3)], via=via)
    yield Case(
        "dynamic_fractions",
        lambda x: [torch.arange(0, x.shape[0], 0.75), torch.arange(-0.9, 2.1, 2.0, dtype=torch.int32)],
        [randn(ROWS)],
        via="compile",
    )


@suite()
def views():
    def dynamic(x):
        return {
            "permuted": x.permute(2, 0, 1).reshape(x.shape[2], -1),
            "sliced": x[1:, ::2, -2:],
            "last": x[-1, :, -1],
            "broadcast_slice": x[:1, :, -1:] * x,
            "expanded": x.unsqueeze(1).expand(-1, 2, -1, -1).flatten(1, 2),
            "squeezed": x[:, :1].squeeze((0, 1)),
            "flipped": x.flip(0, 2),
            "repeated": x.repeat(2, 1, 2, 1),
            "joined": torch.cat([x, x + 10], 2).mean(2),
            "stacked": torch.stack([x, -x], 1),
            "split": x.split([1, 3], 1),
        }

    yield Case("dynamic", dynamic, [randn(Dim("rows", min=3, max=7), 4, Dim("columns", min=3, max=9))])

    def shared_numbers(x):
        """A delegate stores 2.0 and 2 as one value, so a list of sizes can come to hold floats."""
        rows, y = x.shape[0], x.clamp(-1.0, 1.0) + x.clamp(2.0, 4.0)
        return y.view(rows, -1, 4), y.view(rows, 2, 4), y.repeat(rows, 1), y[None].expand(rows, -1, -1)

    yield Case("shared_numbers", shared_numbers, [randn(ROWS, 8)])

    def copies(x):
        return {
            "transposed": aten.transpose_copy(x, 0, -1),
            "t": aten.t_copy(x[0]),
            "narrowed": aten.narrow_copy(x, 2, -3, 2),
            "split": aten.split_copy(x, 2, 2),
            "unbound": aten.unbind_copy(x, 0),
            "stacked": torch.stack([x, x], -1),
            "diagonals": [x.diagonal(1, 2, 1), x.diagonal(-1, 0, 2), x.diagonal(7)],
            "unfolded": x.transpose(1, 2).unfold(1, 3, 2),
            "strided": x.as_strided((3, 4), (2, 7), 1),
            "rolled": [x.roll((1, -7), (0, 2)), x.roll(4)],
            "triangle": x.tril(-1),
        }

    for via in ("portable", "compile"):
        yield Case(f"copies_{via}", copies, [randn(2, 4, 5)], via=via)
    yield Case(
        "slices_clamp",
        lambda x: [x[:, 4:], x[:, :4], x[:, -4:], x[:, :-4], x[:, -6:5:2], x[:, 20:], x[:, : x.shape[0]]],
        [randn(2, 9)],
    )
    yield Case(
        "rank_six",
        lambda x: [
            x.permute(5, 3, 1, 0, 2, 4)[1:, :, ::2].flatten(1, 4),
            x.transpose(0, 5).flip(3).sum((1, 4)),
        ],
        [integers(2, 3, 2, 3, 2, 4, dtype="int32")],
    )
    yield Case(
        "rank_zero",
        lambda x: [
            x.view(1, 1).expand(2, 3),
            x.flip(0),
            x.squeeze(0),
            x.repeat(2),
            x.t(),
            x.unfold(0, 1, 1),
            x.sum(0),
            x.cumsum(0),
            *x.sort(),
            *x.max(0),
        ],
        [randn()],
        via="compile",
    )
    yield Case(
        "odd_halves",
        lambda x: [x.t()[1:], torch.cat([x, x[:1]]), F.pad(x, (1, 1)), x.slice_scatter(x[:, :2], 1, 1, 3)],
        [randn(3, 5, dtype="float16")],
        via="compile",
    )
    yield Case(
        "thirty_two_parts",
        lambda *parts: torch.cat(parts),
        [values([float(i)]) for i in range(32)],
        limits={"max-storage-buffers-per-shader-stage": 8},
    )
    yield Case(
        "mixed_parts",
        lambda x, i: torch.cat([x, i, x.new_zeros(0), i > 4], -1),
        [randn(2, 3), integers(2, 1)],
        via="compile",
    )


@suite()
def empty():
    def operations(x, y):
        return {
            "sum": x + y[:, :1],
            "joined": torch.cat([x, y], 1),
            "reduced": torch.stack([x.sum(1), x.prod(1), x.mean(1), x.any(1)]),
            "across": x.amax(0),
            "range": torch.arange(3, 3),
            "padded": F.pad(x, (1, 1), value=3.0),
            "running": x.cumsum(1),
            "sorted": x.sort(1).values,
            "gathered": y.gather(1, x.long() * 0),
            "scattered": y.scatter_add(1, x.long() * 0, x),
        }

    yield Case("static", operations, [randn(2, 0), randn(2, 4)], via="compile")
    width = Dim("width", max=3)
    yield Case(
        "dynamic", operations, [randn(2, width), randn(2, 4)], calls=[Call(), Call(width=0)], via="compile"
    )


@suite()
def padding():
    def pads(x):
        return {
            "constant": F.pad(x, (1, 2, 0, 3, 2, 0), value=-1.5),
            "cropped": F.pad(x, (-1, 2, 1, -2)),
            **{
                f"{mode}{len(amounts) // 2}": F.pad(x if len(amounts) > 2 else x[0], amounts, mode)
                for mode in ("reflect", "replicate")
                for amounts in ((2, -1), (1, 2, 2, 0), (0, 1, 2, 1, 1, 1))
            },
        }

    yield Case("static", pads, [randn(2, 2, 3, 4)], via="portable")
    yield Case("dynamic", pads, [randn(2, 2, 3, Dim("width", min=4, max=9))], via="compile")


@suite()
def assignments():
    def assign(x, y):
        rows, columns, strided, whole = (x.clone() for _ in range(4))
        rows[1] = y
        columns[:, 1:3] = 7
        strided[:, 1::2] *= y[0]
        return [rows, columns, strided, whole.copy_(y), x.select_scatter(x[:, 0] * 2, 1, -1), x]

    for via in ("vulkan", "compile"):
        columns = Dim("columns", min=5, max=9)
        yield Case(via, assign, [randn(3, columns), randn(columns)], via=via)

    yield Case(
        "as_strided_scatter",
        lambda x, y: x.as_strided_scatter(y, (2, 3), (1, 3), 2),
        [randn(3, 4), randn(2, 3)],
        via="compile",
    )


@suite()
def scalars():
    def integer_sizes(x):
        rows, columns = x.shape
        sizes = [rows + columns, rows * 3 - columns, -rows, (rows - columns) // 2, columns % rows, x.numel()]
        return [
            torch.full((2,), size) for size in (*sizes, torch.sym_max(rows, 4), torch.sym_min(rows, columns))
        ]

    def float_sizes(x):
        rows, columns = x.shape
        sizes = [
            math.ceil(columns / 4),
            math.trunc((rows - 5) / 2),
            round(columns / 2),
            torch.sym_int(rows * 1.5),
        ]
        return [x * (rows / columns), *(torch.full((2,), size) for size in sizes)]

    def truths(x):
        rows, columns = x.shape
        tests = [
            rows < columns,
            rows <= 3,
            rows > columns,
            rows >= 5,
            rows == columns,
            torch.sym_not(rows == 3),
        ]
        return [torch.full((2,), torch.sym_ite(test, rows, columns)) for test in tests]

    calls = [Call(), Call(rows=3, columns=7), Call(rows=5, columns=5), Call(rows=4, columns=2)]
    for function in (integer_sizes, float_sizes, truths):
        yield Case(function.__name__, function, [randn(ROWS, COLUMNS)], calls=calls, via="portable")

    def window(x, start):
        first = start[0].item()
        torch._check(first >= 0)
        torch._check(first <= 5)
        return x.narrow(0, first, 3) * 2

    def with_constraints(module, examples, _):
        """Older exporters leave these ops in a program, where this one turns them into assertions."""
        program = torch.export.export(module, examples).run_decompositions()
        graph = program.graph
        first, second = (node for node in graph.nodes if isinstance(node.meta.get("val"), torch.SymInt))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten.sym_constrain_range.default, (first,), {"min": 1, "max": 9})
            graph.call_function(aten.sym_constrain_range_for_size.default, (second,), {"max": 9})
        return program

    def affine(x, numbers):
        return x * numbers[0].item() + numbers[1].item()

    yield Case(
        "constraints",
        affine,
        [randn(3), values([9, 0])],
        calls=[
            Call(),
            Call(None, values([0, 2]), error="at least 1"),
            Call(None, values([1, 10]), error="at most 9"),
        ],
        prepare=with_constraints,
        golden_fn=affine,
        via="compile",
    )
    yield Case("float_item", lambda x: x * x.max().item(), [randn(3)], via="compile")
    calls = [Call(), Call(None, values([5]))]
    yield Case("position", window, [randn(8), values([2])], calls=calls)
    calls = [*calls, Call(None, values([6]), error="at most 5")]
    yield Case("checked_position", window, [randn(8), values([2])], calls=calls, via="compile")
