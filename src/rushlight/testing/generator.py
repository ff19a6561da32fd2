"""Exports cases and writes their manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import torch

from rushlight.core.disk import replacing
from rushlight.core.errors import Error
from rushlight.frontends import export
from rushlight.frontends.export.tensors import to_numpy
from rushlight.testing.cases import Case
from rushlight.testing.golden import trace_case
from rushlight.testing.manifest import Entry, save_entry, write_manifest

CACHE = Path(".cache", "pte")


def generate(cases: Iterable[Case], folder: Path, cache: Path = CACHE) -> list[Entry]:
    """A case that goes through `compile` has no file, and is left out."""
    entries = [export_case(case, folder, cache) for case in cases if case.via != "compile"]
    write_manifest(folder, entries)
    return entries


def export_case(case: Case, folder: Path, cache: Path = CACHE) -> Entry:
    try:
        traced = trace_case(case)
        pte = cached_pte(traced.program, dict(case.export_options) if case.via == "vulkan" else None, cache)
    except (Error, AssertionError) as error:
        return Entry(folder, case.name, case.required, failure=str(error))
    return save_entry(folder, case.name, pte, traced.script, required=case.required)


def cached_pte(
    program: torch.export.ExportedProgram, options: dict[str, object] | None, cache: Path
) -> bytes:
    path = cache / f"{_fingerprint(program, options)}.pte"
    if not path.exists():
        from rushlight.frontends.export.exporter import write_pte  # It takes seconds to import.

        cache.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(write_pte(program, options))
    return path.read_bytes()


def _fingerprint(program: torch.export.ExportedProgram, options: object) -> str:
    """Everything that the exported bytes depend on."""
    graphs = [module.code for module in program.graph_module.modules() if hasattr(module, "code")]
    types = [str(node.meta.get("val")) for node in program.graph.find_nodes(op="placeholder")]
    versions = [version("executorch"), torch.__version__]
    digest = hashlib.sha256(repr([graphs, types, program.range_constraints, options, versions]).encode())
    digest.update(Path(export.__file__).with_name("exporter.py").read_bytes())
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        digest.update(to_numpy(tensor).tobytes())
    return digest.hexdigest()[:32]
