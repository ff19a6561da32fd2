"""Importing `wgpu` without parsing its C header, which takes half a second of every start.

cffi can compile a header into tables. They are made once and kept in the cache folder, as data: nothing there
is ever run. `wgpu` then gets cffi's compiled `FFI` in place of the one that parses.
"""

from __future__ import annotations

import ast
import io
import marshal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import _cffi_backend
import cffi

from rushlight.core.memos import memo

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
    if (compiled := _compiled_ffi(header)) is None:
        _parsing_init(ffi)
        cffi.FFI.cdef(ffi, header)
    else:
        vars(ffi).update({name: getattr(compiled, name) for name in dir(compiled) if name[0] != "_"})


def _compiled_ffi(header: str) -> Any:
    """None if the tables cannot be kept, or if the private parts of cffi that this rests on have changed."""
    with suppress(AttributeError, ImportError, TypeError, ValueError):
        if tables := memo(f"cffi {cffi.__version__} {marshal.version} {header}", partial(_compile, header)):
            return _cffi_backend.FFI("wgpu", **marshal.loads(tables))
    return None


def _compile(header: str) -> bytes:
    """cffi writes a module of one call, whose keyword arguments are the tables."""
    from cffi.recompiler import make_py_source

    parser, module = object.__new__(cffi.FFI), io.StringIO()
    _parsing_init(parser)
    parser.cdef(header)
    make_py_source(parser, "wgpu", module)  # `emit_python_code` would print to standard output.
    keywords = (node for node in ast.walk(ast.parse(module.getvalue())) if isinstance(node, ast.keyword))
    return marshal.dumps({keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords})
