"""Exports for ExecuTorch's XNNPACK backend, which `export_pte` does not offer."""

from __future__ import annotations

from torch.export import ExportedProgram

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.exporter import mended_exporter


def write_xnnpack_pte(program: ExportedProgram) -> bytes:
    # Importing these first would turn on INFO for the whole process, which `exporter` prevents.
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    try:
        with mended_exporter():
            edge = exir.to_edge_transform_and_lower(
                program, partitioner=[XnnpackPartitioner()], compile_config=config
            )
            return bytes(edge.to_executorch().buffer)
    except Exception as error:
        raise UnsupportedError(f"ExecuTorch cannot export it: {error.__cause__ or error!r}") from error
