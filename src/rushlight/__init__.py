"""Rushlight runs PyTorch models on any GPU through WebGPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from rushlight.core import code as _code  # It notes when the package was imported.
from rushlight.core.errors import Error

__version__ = "0.1.0"

# Each name is imported on first use, so that the command line starts quickly and torch stays optional.
_HOMES = {
    "Device": "api.device",
    "Embedder": "tasks.embed",
    "LLM": "llm",
    "Method": "api.program",
    "Program": "api.program",
    "Reranker": "tasks.rerank",
    "Tensor": "runtime.tensor",
    "Trainer": "tasks.train",
    "Transcriber": "tasks.transcribe",
    "compile": "api.compile",
    "export_pte": "api.export",
    "load": "api.load",
    "verify": "api.verify",
}
__all__ = [
    "LLM",
    "Device",
    "Embedder",
    "Error",
    "Method",
    "Program",
    "Reranker",
    "Tensor",
    "Trainer",
    "Transcriber",
    "compile",
    "export_pte",
    "load",
    "verify",
]

if TYPE_CHECKING:
    from rushlight.api.compile import compile
    from rushlight.api.device import Device
    from rushlight.api.export import export_pte
    from rushlight.api.load import load
    from rushlight.api.program import Method, Program
    from rushlight.api.verify import verify
    from rushlight.llm import LLM
    from rushlight.runtime.tensor import Tensor
    from rushlight.tasks.embed import Embedder
    from rushlight.tasks.rerank import Reranker
    from rushlight.tasks.train import Trainer
    from rushlight.tasks.transcribe import Transcriber
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rushlight' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"rushlight.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
