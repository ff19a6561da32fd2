"""The table of ops in the docs. `python -m rushlight.testing.op_table docs/ops.md` brings it up to date."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

from rushlight.ops import LOWERINGS

_MARKER = "<!-- The rest is written by: python -m rushlight.testing.op_table docs/ops.md -->\n"


def with_table(page: str) -> str:
    families: defaultdict[str, list[str]] = defaultdict(list)
    for name, lowering in sorted(LOWERINGS.items()):
        families[lowering.function.__module__.rpartition(".")[2]].append(f"`{name.removeprefix('aten.')}`")
    rows = [
        f"| [{family}](../src/rushlight/ops/{family}.py) | {', '.join(names)} |\n"
        for family, names in sorted(families.items())
    ]
    heading = f"\n{len(LOWERINGS)} names have a lowering.\n\n| Family | Ops |\n|---|---|\n"
    return "".join([page.partition(_MARKER)[0], _MARKER, heading, *rows])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
