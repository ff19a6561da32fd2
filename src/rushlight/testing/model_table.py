"""The docs' table of models. `python -m rushlight.testing.model_table docs/models.md` updates it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from rushlight.models import FAMILIES, Family
from rushlight.models.multimodal import WRAPPERS

_START = "<!-- This table is written by: python -m rushlight.testing.model_table docs/models.md -->\n"
_HEADING = """
| Family | `model_type` | As the text model of | GGUF | Run with real weights |
|---|---|---|---|---|
"""

# By `model_type`.
_REAL_WEIGHTS = {"llama": "SmolLM2 135M", "smollm3": "SmolLM3 3B", "granitemoehybrid": "Granite 4.0 350M"}


def with_table(page: str) -> str:
    """The table runs from its marker to the next heading."""
    before, _, rest = page.partition(_START)
    return "".join([before, _START, _HEADING, *map(_row, FAMILIES), "\n#", rest.partition("\n#")[2]])


def _row(family: type[Family]) -> str:
    # One that has no GGUF architecture of its own is stored under that of the family that it extends.
    gguf = next((names for base in family.__mro__ if (names := getattr(base, "gguf_architectures", ()))), ())
    cells = [
        f"[{family.title}](../src/{family.__module__.replace('.', '/')}.py)",
        _listed(family.model_types),
        _listed(
            name for name, wrapper in WRAPPERS.items() if set(wrapper.text_types) & set(family.model_types)
        ),
        _listed(gguf),
        _REAL_WEIGHTS.get(family.model_types[0], "No"),
    ]
    return f"| {' | '.join(cells)} |\n"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
