"""The public interface against its snapshot. A line may be added to `public.txt`, but none changed.

To record additions: python -m tests.packaging.test_public_names > tests/packaging/public.txt
"""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import rushlight
from rushlight.api.verify import Report
from rushlight.cli import application
from rushlight.llm.defaults import ChatOptions
from rushlight.llm.reply import Completion, Delta, Logprob, ToolCall
from rushlight.llm.stream import Stream
from rushlight.runtime.results import Dispatched, Run
from rushlight.runtime.stats import Stats
from rushlight.tasks.tokens import Tokens
from rushlight.tasks.transcript import Segment, Transcript

RETURNED = [
    Completion,
    Delta,
    Dispatched,
    Logprob,
    Report,
    Run,
    Stats,
    Stream,
    ToolCall,
    Tokens,
    Segment,
    Transcript,
]
"""Users reach their members, but not their names or constructors."""

PROTOCOLS = {"__bool__", "__call__", "__enter__", "__exit__", "__iter__", "__next__"}


def parameters(name, function):
    """One line for each, so that a new parameter changes no old line."""
    yield f"{name}()"
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(listed):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({parameter.replace(annotation=parameter.empty)}){place}"


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    yield from (f"{kind.__name__}.{field.name}" for field in fields)
    for name, member in vars(kind).items():
        if isinstance(member, property) and not name.startswith("_"):
            yield f"{kind.__name__}.{name}"
        elif inspect.isfunction(member) and (not name.startswith("_") or name in PROTOCOLS):
            yield from parameters(f"{kind.__name__}.{name}", member)


def interface():
    for name in rushlight.__all__:
        exported = getattr(rushlight, name)
        yield f"rushlight.{name}"
        if name not in ("Error", "Method", "Program", "Tensor"):
            yield from parameters(name, exported)
        if inspect.isclass(exported):
            yield from members(exported)
    for kind in RETURNED:
        yield from members(kind)
    yield from (f"generation option {name}" for name in ChatOptions.__annotations__)
    for name, command in typer.main.get_command(application()).commands.items():
        for parameter in command.params:
            yield from (f"command {name} {spelling}" for spelling in parameter.opts)


def test_the_interface_is_as_recorded():
    recorded = set(Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines())
    current = set(interface())
    assert not recorded - current, "these were public, and must keep working"
    assert not current - recorded, "these are new: make them private, or record them for ever"


if __name__ == "__main__":
    print(*sorted(set(interface())), sep="\n")
