"""Typed reading of a checkpoint's JSON settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rushlight.core.errors import FormatError, UnsupportedError


class Settings:
    """A JSON object that remembers what was read from it. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self.file = file
        self._read: set[str] = set()

    def __or__(self, changes: Mapping[str, Any]) -> Settings:
        return Settings(self._values | dict(changes), self.file)

    @property
    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if name not in self._read}

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values.get(name, default)

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self._wrong(name, f"an integer from {least} to {most}", value)
        return int(value)

    def optional_count(self, name: str) -> int | None:
        return None if self.get(name) is None else self.count(name)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._wrong(name, "a positive number", value)
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self._wrong(name, "true or false", value)
        return value

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self._wrong(name, "an object", value)
        return value

    def of_layer(self, number: int, *names: str) -> Settings:
        """What `per_layer_config` changes for one layer, which may only be these settings."""
        layers = {key.lstrip("0") or "0": own for key, own in self.section("per_layer_config").items()}
        own = Settings(Settings(layers, self.file).section(str(number)), f"{self.file}'s per_layer_config")
        own.require_fixed(dict.fromkeys(sorted(own.unread.keys() - names), ()))
        return own

    def require_fixed(self, fixed: Mapping[str, tuple[object, ...]], remedy: str = "") -> None:
        """Refuse each of these settings, unless it is absent or has one of the values listed for it."""
        for name, allowed in fixed.items():
            if (value := self.get(name)) is not None and value not in allowed:
                raise UnsupportedError(f"{name}={value!r:.80} in {self.file} is not implemented{remedy}")

    def _wrong(self, name: str, wanted: str, value: object) -> FormatError:
        if value is None:
            return FormatError(f"{self.file} lacks {name}")
        return FormatError(f"{name} in {self.file} must be {wanted}, not {value!r:.80}")
