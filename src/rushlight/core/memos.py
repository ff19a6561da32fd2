"""Small results that are slow to make, kept in the cache folder so that only one start pays for them.

A file is the SHA-256 of a result, and then the result. Its name is the SHA-256 of what that was made from.
A change to how a result is made must change its key, or the version.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rushlight.core.disk import cache_folder, replacing
from rushlight.core.errors import InputError

VERSION = 1
_DIGEST_BYTES = 32


def memo_folder() -> Path:
    return cache_folder() / f"memos-{VERSION}"


def memo(key: str, make: Callable[[], bytes]) -> bytes | None:
    """What `make` gives, which `key` must decide. None, without a call, if there is nowhere to keep it."""
    try:
        path = memo_folder() / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    except RuntimeError:  # The user has no home folder.
        return None
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(result := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return result
    made = None
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            made = make()
            file.write(hashlib.sha256(made).digest() + made)
    return made
