"""Assembles a shader from a template and the functions through which it reads and writes tensors.

A template holds an algorithm, and not how its operands are stored. Its readers compute operands through
whatever was fused into them and give zero beyond the edges; its writers run the epilogue and ignore what is
beyond the edges.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jinja2

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Expr, Shape, Size
from rushlight.ir.graph import Value, ancestors
from rushlight.ir.views import View, dense_strides
from rushlight.kernels import prelude, scalars
from rushlight.kernels.bindings import Bindings
from rushlight.kernels.blocks import Blocks, field_type
from rushlight.kernels.elements import Body, ravel, spell
from rushlight.kernels.task import Launch, Stored, Task
from rushlight.plan.schema import Shader
from rushlight.plan.storage import Storage
from rushlight.quant import BLOCK, packing

_SUBGROUPS = "enable subgroups;\ndiagnostic(off, subgroup_uniformity);"

_symbols: ContextVar[Mapping[str, int]] = ContextVar("symbols")


def _compiled_templates() -> jinja2.BytecodeCache | None:
    """Jinja's per-user cache in the temporary folder, since parsing the templates slows every start."""
    try:
        return jinja2.FileSystemBytecodeCache(pattern="rushlight-%s.cache")
    except (OSError, RuntimeError):
        return None


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        bytecode_cache=_compiled_templates(),
        loader=jinja2.PackageLoader(__package__, ""),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="$",
        auto_reload=False,
        finalize=lambda value: spell(value, _symbols.get()) if isinstance(value, Expr) else value,
    )


class Unused(NamedTuple):
    """A step on an axis beyond whose edge results are thrown away, so that any value will do there."""

    step: int


Step: TypeAlias = int | Unused | None


class Kernel:
    """One dispatch under construction.

    Readers and writers take one i32 coordinate an axis. With a `run` above 1 they move that many
    neighbours on the last axis, whose coordinate then counts runs: 4 as a `vec4`, more as an array of
    them. `tile` gives the multiple of elements to which the template rounds each axis up, or None for an
    axis that it may overshoot at any size; axes that it cannot overshoot are not checked.
    """

    entry = "run"
    """The WGSL function that every thread calls."""

    def __init__(self, name: str, task: Task) -> None:
        self.name = name
        self.task = task
        self._bindings = Bindings()
        self._functions: list[str] = []
        self._touched: dict[Stored, Size] = {}
        """For buffers of which the dispatch reaches only a part: how many elements."""

    def reader(self, name: str, value: Value, *, run: int = 1, tile: Sequence[Step] = ()) -> None:
        kind = scalars.scalar_type(value.dtype)
        if run > 1 and not expr.divides(run, value.shape[-1]):
            self.reader(f"{name}_one", value, tile=[*(tile or [1] * value.rank)[:-1], None])
            calls = [f"{name}_one({_arguments(value.rank, run, lane)})" for lane in range(run)]
            self._define(name, value.rank, [f"return {_gather(kind, calls)};"], _run_type(kind, run))
            return
        body = self._body()
        self._touch(value)
        start, within = _locate(body, value.shape, dense_strides(value.shape), run, tile)
        elements = [body.element(value, start + lane) for lane in range(run)]
        if within:
            elements = [f"select({scalars.literal(0, value.dtype)}, {x}, {within})" for x in elements]
        lines = [*body.lines, f"return {_gather(kind, elements)};"]
        self._define(name, value.rank, lines, _run_type(kind, run))

    def half_reader(self, name: str, value: Value, *, tile: Sequence[Step]) -> None:
        """A reader of runs of 8 that gives them as f16, packed into a `vec4u`."""
        body = self._body()
        start, within = _locate(body, value.shape, dense_strides(value.shape), 8, tile)
        if words := expr.divides(8, value.shape[-1]) and body.stored_halves(value, start):
            self._touch(value)
            lines = [
                *body.lines,
                f"return select(vec4u(), {words}, {within});" if within else f"return {words};",
            ]
        else:
            self.reader(f"{name}_floats", value, run=8, tile=tile)
            pairs = ", ".join(f"pack2x16float(x[{i}].{pair})" for i in range(2) for pair in ("xy", "zw"))
            coordinates = ", ".join(f"c{axis}" for axis in range(value.rank))
            lines = [f"let x = {name}_floats({coordinates});", f"return vec4u({pairs});"]
        self._define(name, value.rank, lines, "vec4u")

    def block_reader(self, name: str, blocks: Blocks, shape: Shape, *, tile: Sequence[Step]) -> None:
        """A reader of whole blocks of a quantised matrix, seen as `shape`. Beyond an edge it repeats one.

        It gives a `Fetched`, which `opened` turns into the format's struct when the time comes to use it.
        """
        body = self._body()
        start, _ = _locate(body, shape, dense_strides(shape), BLOCK, tile)
        fields, block = body.fields(blocks, start // BLOCK), f"{blocks.format.name}_block"
        members = ", ".join(f"field{i}: {field.type}" for i, field in enumerate(fields))
        opened = ", ".join(field.opened.format(f"fetched.field{i}") for i, field in enumerate(fields))
        self._functions.append(f"struct Fetched {{ {members} }}")
        self._functions.append(f"fn opened(fetched: Fetched) -> {block} {{ return {block}({opened}); }}")
        loaded = ", ".join(field.loaded for field in fields)
        self._define(name, len(shape), [*body.lines, f"return Fetched({loaded});"], "Fetched")

    def raw_array(self, stored: Stored, element: str, *, written: bool = True) -> str:
        """The name of a buffer that the template reaches by itself."""
        return (self._bindings.writable if written else self._bindings.readable)(stored, element)

    def writer(
        self,
        name: str,
        output: int | Stored = 0,
        *,
        shape: Shape | None = None,
        window: View | None = None,
        run: int = 1,
        tile: Sequence[Step] = (),
    ) -> None:
        """Store one of the task's results, or scratch, seen as `shape` or through a `window` into it.

        `run` is 1 or 4. A window into f16 is a cache write, which fails the call if a value overflows.
        """
        if isinstance(output, Stored):
            target, made = output, output()
            result = made
        else:
            target, result = self.task.targets[output], self.task.results[output]
            made = self.task.node.outputs[output]
        shape = made.shape if shape is None else shape
        view = window or View(shape, dense_strides(shape), 0)
        rank, kind = len(view.shape), scalars.scalar_type(made.dtype)
        if run > 1 and not all(
            expr.divides(run, x) for x in (view.shape[-1], view.offset, *view.strides[:-1])
        ):
            edges = [*(tile or [1] * rank)[:-1], None]
            self.writer(f"{name}_one", output, shape=shape, window=window, tile=edges)
            calls = [f"{name}_one({_arguments(rank, run, lane)}, value[{lane}]);" for lane in range(run)]
            self._define(name, rank, calls, takes=_run_type(kind, run))
            return
        body = self._body()
        self._touched[target] = expr.product(view.shape)
        axes = _axes(view.shape, run, tile)
        for axis, (extent, ragged) in enumerate(axes):
            if ragged:
                body.lines.append(f"if (c{axis} >= {body.size(extent)}) {{ return; }}")
        coordinates = [expr.index(f"c{axis}", extent) for axis, (extent, _) in enumerate(axes)]
        start = view.offset + _position(coordinates, view.strides, run)
        for lane in range(run):
            body.assume(made, start + lane, body.let(f"value[{lane}]") if run > 1 else "value")
        values = [_as_stored(body.element(result, start + lane), target) for lane in range(run)]
        if window is not None and target.storage is Storage.F16:
            values = [body.let(f"fit_cache({value})") for value in values]
        store = self._bindings.store(target, body.let(body.size(start // run)), values)
        self._define(name, rank, [*body.lines, store], takes=_run_type(kind, run))

    def launch(
        self,
        template: str,
        *,
        threads: int,
        groups: Size,
        flops: Size,
        subgroups: bool = False,
        enables: str = "",
        attributes: str = "",
        **constants: Any,
    ) -> Launch:
        """Render `kernels/<template>.wgsl`, which defines `fn run(group: i32, thread: i32)`."""
        symbols = self.task.symbols
        token = _symbols.set(symbols)
        try:
            algorithm = _templates().get_template(f"{template}.wgsl").render(threads=threads, **constants)
            code = "\n".join([*self._decoders(), *self._functions, algorithm])
            code = f"{prelude.needed_by(code + spell(groups, symbols))}\n{code}"
            faults = self._bindings.fault_functions() if "raise_" in code else ""
            source = (
                _templates()
                .get_template("shader.wgsl")
                .render(
                    enables=_SUBGROUPS if subgroups else enables,
                    attributes=attributes,
                    vectors=max(1, -(-len(symbols) // 4)),
                    declarations=self._bindings.declarations(),
                    faults=faults,
                    code=code,
                    entry=self.entry,
                    threads=threads,
                    folded_groups=groups if expr.upper(groups) > self.task.profile.grid else None,
                )
            )
        finally:
            _symbols.reset(token)
        buffers = self._bindings.buffers
        traffic = sum(self._touched.get(b, expr.product(b.shape)) * b.storage.bits for b in buffers) // 8
        return Launch(
            Shader(self.name, source, threads, self._bindings.writes), buffers, groups, flops, traffic
        )

    def launch_jobs(self, template: str, jobs: Size, work: Size, **constants: Any) -> Launch:
        """One thread for each of `jobs`, which does about `work` steps."""
        threads = self.threads(64)
        groups = expr.ceildiv(jobs, threads)
        return self.launch(
            template, threads=threads, groups=groups, flops=jobs * work, jobs=jobs, **constants
        )

    def threads(self, wanted: int) -> int:
        """The largest power of two up to `wanted` that the device allows in a workgroup."""
        return 1 << min(wanted, self.task.profile.invocations).bit_length() - 1

    def _decoders(self) -> list[str]:
        template, formats = _templates().get_template("blocks.wgsl"), self._bindings.formats.values()
        decoders = [template.render(format=each, field_type=field_type) for each in formats]
        return [packing.WGSL, *decoders] if decoders else []

    def _touch(self, value: Value) -> None:
        """A reader reaches no more of a buffer than it has elements, as in a lookup or a cache."""
        for op in (node.op for node in ancestors([value])):
            if isinstance(op, Stored):
                self._touched[op] = expr.minimum(
                    expr.product(op.shape), self._touched.get(op, 0) + value.numel
                )

    def _body(self) -> Body:
        return Body(self._bindings, self.task.symbols)

    def _define(self, name: str, rank: int, lines: Sequence[str], gives: str = "", takes: str = "") -> None:
        parameters = [f"c{axis}: i32" for axis in range(rank)] + ([f"value: {takes}"] if takes else [])
        header = f"fn {name}({', '.join(parameters)}){f' -> {gives}' if gives else ''} {{"
        self._functions.append("\n".join([header, textwrap.indent("\n".join(lines), "  "), "}"]))


def _axes(shape: Shape, run: int, tile: Sequence[Step]) -> list[tuple[Size, bool]]:
    """Each axis's extent in coordinates, and whether the template may go beyond it."""
    extents = [*shape[:-1], shape[-1] // run] if shape else []
    steps = [step.step if isinstance(step, Unused) else step for step in tile or [1] * len(shape)]
    ragged = [step is None or not expr.divides(step, size) for step, size in zip(steps, shape, strict=True)]
    return list(zip(extents, ragged, strict=True))


def _locate(
    body: Body, shape: Shape, strides: Shape, run: int, tile: Sequence[Step]
) -> tuple[Size, str | None]:
    """Where a reader's coordinates lead once clamped, and the name of whether they were within bounds."""
    coordinates, inside = [], []
    for axis, (extent, ragged) in enumerate(_axes(shape, run, tile)):
        given = f"c{axis}"
        if ragged:
            if not isinstance(tile[axis], Unused):
                inside.append(f"{given} < {body.size(extent)}")
            given = body.let(f"min({given}, {body.size(extent - 1)})")
        coordinates.append(expr.index(given, extent))
    # `&`, since each `&&` is a branch, and SwiftShader takes minutes to compile a few hundred of them.
    within = body.let(" & ".join(f"({test})" for test in inside)) if inside else None
    return _position(coordinates, strides, run), within


def _position(coordinates: Sequence[Size], strides: Shape, run: int) -> Size:
    return ravel([*coordinates[:-1], coordinates[-1] * run], strides) if coordinates else 0


def _arguments(rank: int, run: int, lane: int) -> str:
    return ", ".join([*(f"c{axis}" for axis in range(rank - 1)), f"c{rank - 1} * {run} + {lane}"])


def _run_type(kind: str, run: int) -> str:
    return kind if run == 1 else f"vec4<{kind}>" if run == 4 else f"array<vec4<{kind}>, {run // 4}>"


def _gather(kind: str, elements: Sequence[str]) -> str:
    if len(elements) == 1:
        return elements[0]
    vectors = [f"vec4<{kind}>({', '.join(elements[i : i + 4])})" for i in range(0, len(elements), 4)]
    return vectors[0] if len(vectors) == 1 else f"{_run_type(kind, len(elements))}({', '.join(vectors)})"


def _as_stored(name: str, target: Stored) -> str:
    if target.dtype is DType.BOOL:
        return f"i32({name})"
    return f"round_to_bf16({name})" if target.dtype is DType.BF16 else name
