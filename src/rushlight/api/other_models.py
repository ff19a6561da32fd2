"""What to tell someone who gives `load` a model that is neither a `.pte` nor a bundle."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rushlight.plan.bundle.manifest import MANIFEST

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w+)?")
_FROM_PYTORCH = "give {} to rushlight.compile, or to rushlight.export_pte for a .pte"
_BY_SUFFIX = {
    ".pt2": _FROM_PYTORCH.format("torch.export.load(path)"),
    ".onnx": "Rushlight does not read ONNX; " + _FROM_PYTORCH.format("the model's PyTorch module"),
    ".pt": _FROM_PYTORCH.format("the model's PyTorch module"),
    ".pth": _FROM_PYTORCH.format("the model's PyTorch module"),
}


def is_checkpoint(folder: Path) -> bool:
    """A folder as Hugging Face's libraries save it, or one of GGUF files."""
    return not (folder / MANIFEST).exists() and any([*folder.glob("config.json"), *folder.glob("*.gguf")])


def remedy_for(path: Path) -> str | None:
    """The command or call that would take this model, if its name shows what it is."""
    if not os.path.exists(path):  # noqa: PTH110 (it never raises)
        is_hub_name = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix != ".pte"
        return _as_language_model(path.as_posix()) if is_hub_name and not path.parent.exists() else None
    if path.suffix == ".gguf" or (path.is_dir() and is_checkpoint(path)):
        return _as_language_model(path)
    if path.suffix == ".safetensors":
        return _as_language_model(path.parent)
    return _BY_SUFFIX.get(path.suffix)


def _as_language_model(name: object) -> str:
    name = f'"{name}"' if " " in str(name) else name
    return f"for a language model, use `rushlight generate {name} PROMPT`, `rushlight chat` or rushlight.LLM"
