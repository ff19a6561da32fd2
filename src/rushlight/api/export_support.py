"""The optional packages behind `compile`, `verify` and `export_pte`."""

from __future__ import annotations

from importlib.util import find_spec

from rushlight.core.errors import UnsupportedError


def require_package(package: str, function: str) -> None:
    if find_spec(package) is None:
        raise UnsupportedError(f'rushlight.{function} needs {package}; pip install "rushlight[{package}]"')
