"""The WGSL library in `prelude.wgsl`. A shader gets only the functions that it uses."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files


@cache
def _functions() -> dict[str, str]:
    source = files(__package__).joinpath("prelude.wgsl").read_text(encoding="utf-8")
    return {
        match[1]: match[0] for match in re.finditer(r"^fn (\w+)\(.*?^}", source, re.MULTILINE | re.DOTALL)
    }


def needed_by(source: str) -> str:
    """The functions that `source` calls, and those that they call."""
    functions, pending = _functions(), [source]
    used: set[str] = set()
    while pending:
        called = set(re.findall(r"\b(\w++)\(", pending.pop())) & functions.keys() - used
        used |= called
        pending += [functions[name] for name in called]
    return "\n".join(text for name, text in functions.items() if name in used)


def raises_fault(source: str) -> bool:
    return "raise_" in source or "raise_" in needed_by(source)
