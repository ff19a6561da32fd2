"""`wgpu` with compiled declarations is the `wgpu` that parses them, for Rushlight and for its host."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cffi
import pytest

from rushlight.runtime.declarations import precompiled
from rushlight.runtime.libraries import library
from tests.support.processes import output_of

RUN = """
import sys, numpy, rushlight
from tests.support import programs

program = rushlight.load(programs.layer(), device=rushlight.Device(library="wgpu"))
numpy.testing.assert_allclose(program(programs.rows()), programs.layer_result(programs.rows()), atol=1e-5)
print("parsed" if "pycparser" in sys.modules else "loaded")
"""


def test_only_the_first_start_parses_and_it_prints_nothing(tmp_path):
    assert [output_of("-c", RUN, RUSHLIGHT_CACHE=tmp_path) for _ in range(2)] == ["parsed\n", "loaded\n"]


@pytest.mark.parametrize(
    "obstacle",
    [
        "import os; os.environ['RUSHLIGHT_CACHE'] = os.devnull",
        "import cffi.recompiler; del cffi.recompiler.make_py_source",
        "import wgpu.backends.wgpu_native",
    ],
    ids=["no cache", "another cffi", "imported already"],
)
def test_parsing_stands_in(obstacle, tmp_path):
    assert output_of("-c", obstacle + RUN, RUSHLIGHT_CACHE=tmp_path) == "parsed\n"


def test_every_constant_and_every_type_that_wgpu_names_is_the_same():
    bindings = library("wgpu").part("_ffi")
    parsing = cffi.FFI()
    with precompiled():
        compiled = cffi.FFI()
    for ffi in (parsing, compiled):
        ffi.cdef(bindings.get_wgpu_header())
    assert "typeof" in vars(compiled)

    theirs, ours = (ffi.dlopen(bindings.lib_path) for ffi in (parsing, compiled))
    constants = {}
    for name in filter(re.compile("WGPU").match, dir(theirs)):
        with suppress(NotImplementedError):  # Its value is an expression, which neither kind can read.
            constants[name] = getattr(theirs, name)
    assert len(constants) > 400
    assert {name: getattr(ours, name) for name in constants} == constants

    def layout(ffi, name):
        kind = ffi.typeof(name.replace("void(", "void(*)("))
        record = kind.item if kind.kind in ("pointer", "array") else kind
        fields = (record.kind == "struct" and record.fields) or []
        return kind.kind, [(member, field.offset, ffi.sizeof(field.type)) for member, field in fields]

    code = "".join(path.read_text() for path in Path(bindings.__file__).parent.glob("*.py"))
    names = set(
        re.findall(r'(?:new_struct|new_struct_p|new_array|ffi\.(?:new|cast|callback))\(\s*"(.+?)"', code)
    )
    assert len(names) > 80
    assert {name: layout(compiled, name) for name in names} == {name: layout(parsing, name) for name in names}


def test_other_threads_keep_an_ordinary_ffi():
    def length():
        ffi = cffi.FFI()
        for declaration in ("typedef char byte;", "typedef byte word[4];"):
            ffi.cdef(declaration)
        return ffi.sizeof("word")

    with precompiled(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(length).result() == 4
    assert length() == 4
