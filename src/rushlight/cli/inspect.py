"""`rushlight inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rushlight.cli import options
from rushlight.cli.language import loading_options
from rushlight.cli.text import in_units
from rushlight.core.errors import InputError

if TYPE_CHECKING:
    from rushlight.plan.profile import Profile
    from rushlight.plan.schema import Literal, Method, Plan, Port


def inspect(
    command: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{options.LLM_NAMES}, or a bundle.")],
    ir: Annotated[bool, typer.Option("--ir", help="Print each method's graph after the passes.")] = False,
    wgsl: Annotated[bool, typer.Option("--wgsl", help="Print every shader.")] = False,
    data: options.Data = None,
    revision: options.Revision = None,
    weights: options.Weights = None,
    context: options.Context = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Show a model's methods, memory and routes.

    It says why each fast route declined. Nothing is uploaded. With --profile baseline or fast, no
    adapter is needed.
    """
    from rushlight.api.load import is_bundle, read_model
    from rushlight.ir.printer import format_graph
    from rushlight.llm.source import is_language_model, read_source
    from rushlight.plan.bundle import Bundle
    from rushlight.plan.profile import BASELINE, FAST
    from rushlight.runtime.adapters import choose_adapter

    def target() -> Profile:
        portable = {"baseline": BASELINE, "fast": FAST}.get(profile)
        return portable or choose_adapter(adapter, library).profile(profile, {})

    graphs = {}
    if is_language_model(model):
        if ir:
            raise InputError("--ir is for a .pte; a checkpoint's architecture is in its family's file")
        source = read_source(model, random_shapes=True, **loading_options(command.params))
        decoder = source.compile(target(), None)
        plan, layout = decoder.plan, decoder.layout
        print(f"model: {source.name}, with a context of {layout.context} for up to {layout.lanes} sequences")
    elif not is_bundle(model):
        program, chosen = read_model(model, data, kv_cache, precision, weights), target()
        plan, _ = program.compile(chosen)
        graphs = program.optimized(chosen) if ir else {}
    elif ir:
        raise InputError("a bundle holds no graph; inspect the .pte that it was made from")
    else:
        plan, _ = Bundle(Path(model)).best_plan(target())
    print(*_summary(plan), sep="\n")
    for name, method in plan.methods.items():
        print("", *_method(name, method), sep="\n")
        if ir:
            print("", format_graph(graphs[name]), sep="\n")
    for number, shader in enumerate(plan.shaders if wgsl else ()):
        print(f"\n// Shader {number}: {shader.kernel}, with THREADS = {shader.threads}\n{shader.source}")


def _summary(plan: Plan) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for buffer in plan.buffers:
        sizes[buffer.role] += buffer.size
    parts = ", ".join(f"{role} {in_units(size)}" for role, size in sizes.most_common())
    yield f"profile: {plan.profile.name}{', with kernels for a software adapter' * plan.profile.software}"
    yield f"memory: {in_units(plan.nbytes)}" + (f" ({parts})" if parts else "")
    yield f"shaders: {len(plan.shaders)}"


def _method(name: str, method: Method) -> Iterator[str]:
    yield f"method {name}"
    for kind, ports in (("input", method.inputs), ("output", method.outputs)):
        for position, port in enumerate(ports):
            yield f"  {kind} {position}: {_port(port, method)}"
    steps = Counter((step.op, tuple(r.name for r in step.routes), step.declined) for step in method.steps)
    for (op, routes, declined), count in steps.most_common():
        yield f"  {count:4} x {op}: {', else '.join(routes)}"
        for route, reason in declined:
            yield f"           {route} declined: {reason}"


def _port(port: Port | Literal, method: Method) -> str:
    """A size that varies between calls is shown by its bound."""
    from rushlight.plan.schema import Literal

    if isinstance(port, Literal):
        return repr(port.value)

    def is_fixed(register: int) -> bool:
        instruction = register - len(method.symbols)  # The symbols' registers come first.
        return instruction >= 0 and method.program[instruction].op == "const"

    sizes = [f"{'' if is_fixed(r) else '<='}{most}" for r, most in zip(port.shape, port.largest, strict=True)]
    return f"{port.dtype}[{', '.join(sizes)}]"
