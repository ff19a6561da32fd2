"""Telling whether something on disk was made by the very code that is running."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IMPORTED_AT = time.time()


def code_digest() -> str | None:
    """None if the files may not be what is running: after an upgrade of a live process, or in a zip."""
    digest, changed = hashlib.sha256(), []
    try:
        for path in sorted(_source_files()):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path would double the time.)
                digest.update(file.read())
                status = os.fstat(file.fileno())
            changed.append(max(status.st_mtime, status.st_ctime))
    except OSError:
        return None
    return digest.hexdigest() if max(changed, default=math.inf) < IMPORTED_AT else None


def _source_files() -> Iterator[str]:
    for folder, inner, files in os.walk(PACKAGE):
        inner[:] = set(inner) - {"__pycache__"}
        yield from (f"{folder}/{file}" for file in files)
