"""Cases, and the suites that hold them."""

from __future__ import annotations

import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rushlight.core.dtypes import Array
from rushlight.testing.inputs import Dim, Formula


class Call:
    """One call of a case's program. State lasts from each call to the next.

    Args:
        inputs: in place of the case's own, by position; None keeps one.
        route: the route, or routes, that must run when the program has a GPU's kernels.
        software_route: the same, when it has a software adapter's.
        dispatches: the most that the call may take, to show that ops fuse.
        error: a pattern in the `rushlight.Error` that the call must raise.
        sizes: each `Dim`'s size, by name.
    """

    def __init__(
        self,
        *inputs: Formula | Array | None,
        route: str | Sequence[str] = (),
        software_route: str | Sequence[str] = (),
        dispatches: int | None = None,
        error: str | None = None,
        **sizes: int,
    ) -> None:
        self.inputs = inputs
        self.routes = [route] if isinstance(route, str) else list(route)
        self.software_routes = [software_route] if isinstance(software_route, str) else list(software_route)
        self.dispatches = dispatches
        self.error = error
        self.sizes = sizes


@dataclass(frozen=True)
class Case:
    """A module or a function of tensors, and the inputs on which it must agree with PyTorch."""

    name: str
    module: Any
    """It may return many tensors. The keys of a dict name them in a failure."""
    inputs: Sequence[Formula | Array]
    _: KW_ONLY
    calls: Sequence[Call] = ()
    """By default one call; with a `Dim`, three: long, short and long again."""
    via: Literal["vulkan", "portable", "compile"] = "vulkan"
    """A `.pte` with Vulkan delegates, a `.pte` with none, or `rushlight.compile`."""
    atol: float | None = None
    rtol: float | None = None
    golden_fn: Callable[..., Any] | None = None
    """Gives the expected results from the input tensors, where eager PyTorch is no oracle."""
    golden_dtype: Literal["float64", "float32"] | None = None
    prepare: Callable[[Any, tuple[Any, ...], Any], Any] | None = None
    """Takes the module, example inputs and dynamic shapes, and gives the module to test: a quantised one."""
    export_options: Mapping[str, Any] = field(default_factory=dict)
    """For `VulkanPartitioner`, such as `force_fp16`."""
    load_options: Mapping[str, str] = field(default_factory=dict)
    """`precision` and `kv_cache`."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """Lower device limits to compile for, by their WebGPU names."""
    required: bool = True
    """Whether a failure to export it fails the run."""
    heavy: bool = False
    """Whether it is left out unless asked for."""

    @property
    def dims(self) -> set[Dim]:
        shapes = (given.shape for given in self.inputs if isinstance(given, Formula))
        return {size for shape in shapes for size in shape if isinstance(size, Dim)}

    def all_calls(self) -> Sequence[Call]:
        if self.calls or not self.dims:
            return self.calls or [Call()]
        short: dict[str, Any] = {dim.name: max(dim.min, dim.max // 3, 1) for dim in self.dims}
        return [Call(), Call(**short), Call()]

    def inputs_of(self, call: Call, number: int) -> list[Formula | Array]:
        if unknown := call.sizes.keys() - {dim.name for dim in self.dims}:
            raise ValueError(f"{self.name} has no Dim named {', '.join(sorted(unknown))}")
        chosen = list(self.inputs)
        for position, given in enumerate(call.inputs):
            chosen[position] = chosen[position] if given is None else given
        return [
            given.settled(call.sizes, seed=100 * number + position) if isinstance(given, Formula) else given
            for position, given in enumerate(chosen)
        ]


@dataclass(frozen=True)
class Suite:
    name: str
    build: Callable[[], Iterable[Case]]
    atol: float
    rtol: float
    golden_dtype: Literal["float64", "float32"]

    def cases(self) -> list[Case]:
        import torch

        torch.manual_seed(zlib.crc32(self.name.encode()))  # Modules draw their weights as they are built.
        return [
            replace(
                case,
                name=f"{self.name}.{case.name}",
                atol=self.atol if case.atol is None else case.atol,
                rtol=self.rtol if case.rtol is None else case.rtol,
                golden_dtype=case.golden_dtype or self.golden_dtype,
            )
            for case in self.build()
        ]


def suite(
    *, atol: float = 1e-4, rtol: float = 1e-4, golden_dtype: Literal["float64", "float32"] = "float64"
) -> Callable[[Callable[[], Iterable[Case]]], Suite]:
    """Register a function that yields cases. The arguments are its cases' defaults."""
    return lambda build: Suite(build.__name__, build, atol, rtol, golden_dtype)


def collect(paths: Iterable[Path]) -> list[Case]:
    """The cases in these files, and in the files of these folders that are not pytest's own."""
    files = [file for path in paths for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]
    cases: dict[str, Case] = {}
    for file in files:
        if file.name.startswith(("test_", "conftest")):
            continue
        for case in (case for found in _suites(file) for case in found.cases()):
            if cases.setdefault(case.name, case) is not case:
                raise ValueError(f"two cases are named {case.name}")
    return list(cases.values())


def _suites(file: Path) -> list[Suite]:
    spec = importlib.util.spec_from_file_location(f"rushlight_suite_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return [value for value in vars(module).values() if isinstance(value, Suite)]
