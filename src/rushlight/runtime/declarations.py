"""Importing `wgpu` without parsing its C header, which takes half a second of every start.

cffi can compile a header into tables. They are made once and kept in the cache folder, as data: nothing there
is ever run. `wgpu` then gets cffi's compiled `FFI` in place of the one that parses.
"""

from __future__ import annotations

import ast
import hashlib
import io
import marshal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import _cffi_backend
import cffi

from rushlight.core.disk import cache_folder, replacing
from rushlight.core.errors import InputError

# A file is the SHA-256 of its tables, and then those as `marshal` writes them. Its name holds this version.
VERSION = 1
_DIGEST_BYTES = 32
_NO_CACHE = (OSError, InputError, RuntimeError)  # The last is for a user who has no home folder.

_parsing_init = cffi.FFI.__init__
_lock = threading.Lock()


@contextmanager
def precompiled() -> Iterator[None]:
    """An `FFI` that this thread makes meanwhile takes one header, and loads its tables if they are kept."""
    importer = threading.get_ident()

    def init(ffi: Any, *arguments: Any, **options: Any) -> None:
        if threading.get_ident() == importer:
            ffi.cdef, ffi.set_source = partial(_declare, ffi), lambda *_: None
        else:
            _parsing_init(ffi, *arguments, **options)

    with _lock:
        cffi.FFI.__init__ = init
        try:
            yield
        finally:
            cffi.FFI.__init__ = _parsing_init


def _declare(ffi: Any, header: str) -> None:
    """This rests on private parts of cffi, so parsing stays as the fallback."""
    try:
        compiled = _cffi_backend.FFI("wgpu", **_tables(header))
    except (AttributeError, ImportError, TypeError, ValueError):
        _parsing_init(ffi)
        cffi.FFI.cdef(ffi, header)
    else:
        vars(ffi).update({name: getattr(compiled, name) for name in dir(compiled) if name[0] != "_"})


def _tables(header: str) -> dict[str, Any]:
    name = hashlib.sha256(f"{cffi.__version__} {marshal.version} {header}".encode()).hexdigest()[:32]
    place = f"declarations/{name}.{VERSION}"
    with suppress(*_NO_CACHE):
        stored = (cache_folder() / place).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return dict(marshal.loads(stored[_DIGEST_BYTES:]))
    tables = _compile(header)
    data = marshal.dumps(tables)
    with suppress(*_NO_CACHE):  # Then the next start is only as slow as this one.
        path = cache_folder() / place
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
    return tables


def _compile(header: str) -> dict[str, Any]:
    """cffi writes a module of one call, whose keyword arguments are the tables."""
    from cffi.recompiler import make_py_source

    parser, module = object.__new__(cffi.FFI), io.StringIO()
    _parsing_init(parser)
    parser.cdef(header)
    make_py_source(parser, "wgpu", module)  # `emit_python_code` would print to standard output.
    keywords = (node for node in ast.walk(ast.parse(module.getvalue())) if isinstance(node, ast.keyword))
    return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
