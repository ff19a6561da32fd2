"""The GGUF reader, against the `gguf` package, and on files that are damaged or hostile."""

import contextlib
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType

import rushlight
from rushlight.formats import gguf as reader
from rushlight.formats.gguf import read_gguf
from tests.support import gguf_fuzzing
from tests.support.gguf_files import Writer

VALUES = {
    GGUFValueType.UINT8: 255,
    GGUFValueType.INT8: -128,
    GGUFValueType.UINT16: 65535,
    GGUFValueType.INT16: -32768,
    GGUFValueType.UINT32: 2**32 - 1,
    GGUFValueType.INT32: -(2**31),
    GGUFValueType.UINT64: 2**64 - 1,
    GGUFValueType.INT64: -(2**63),
    GGUFValueType.FLOAT32: -0.375,
    GGUFValueType.FLOAT64: 1e300,
    GGUFValueType.BOOL: True,
    GGUFValueType.STRING: "a\0\n\N{LLAMA}" * 100,
}


def read(data):
    return read_gguf(memoryview(data))


def test_metadata_of_every_type_is_plain_python(tmp_path):
    writer, expected = Writer(tmp_path / "a.gguf", "llama"), {"general.architecture": "llama", "none": []}
    writer.add_key_value("none", [], GGUFValueType.ARRAY)
    for kind, value in VALUES.items():
        items = [value, type(value)(), value]
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", items, GGUFValueType.ARRAY, kind)
        expected |= {kind.name: value, f"{kind.name}s": items}
    assert repr(dict(read(writer.finish().read_bytes()).metadata)) == repr(expected)


@pytest.mark.parametrize("alignment", [32, 8, 4096])
def test_tensors_of_every_type_are_the_gguf_packages(alignment, tmp_path):
    writer, generator = Writer(tmp_path / "a.gguf", "llama"), np.random.default_rng(0)
    writer.add_custom_alignment(alignment)
    # The package still gives Q8_1, which no file holds, the size that it had before ggml shrank it.
    for kind in set(GGMLQuantizationType) - {GGMLQuantizationType.Q8_1}:
        shape = (*[2, 1, 3][: kind % 4], 5 * gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(kind.name, generator.integers(0, 256, shape, np.uint8), raw_dtype=kind)
    path = writer.finish()
    ours, theirs = read(path.read_bytes()).tensors, gguf.GGUFReader(path).tensors
    assert list(ours) == [tensor.name for tensor in theirs]
    for expected, tensor in zip(theirs, ours.values(), strict=True):
        assert (tensor.name, tensor.type) == (expected.name, expected.tensor_type.name)
        assert tensor.shape == tuple(expected.shape[::-1])
        assert (tensor.data.dtype, tensor.data.ndim, tensor.data.flags.owndata) == (np.uint8, 1, False)
        assert tensor.data.tobytes() == expected.data.tobytes()


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, code, value):
    return string(name) + struct.pack("<I", code) + value


def array(code, count, items=b"", name=b"a"):
    return key(name, 9, struct.pack("<IQ", code, count) + items)


def tensor(name=b"t", sizes=(8,), code=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, code, offset)


def file(keys=(), tensors=(), *, version=3, counts=None):
    header = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + 64)


def test_what_the_format_allows_but_converters_do_not_write():
    odd = [tensor(b"late", offset=32), tensor(b"scalar", ()), tensor(b"empty", (8, 0), offset=32)]
    tensors = read(file([key(b"general.name", 8, string(b"caf\xe9"))], odd, version=2)).tensors
    assert [(t.shape, len(t.data)) for t in tensors.values()] == [((8,), 32), ((), 4), ((0, 8), 0)]


def test_a_type_that_ggml_has_dropped_keeps_its_name():
    assert read(file(tensors=[tensor(sizes=(32,), code=31)])).tensors["t"].type == "Q4_0_4_4"


def test_an_array_is_decoded_only_when_it_is_asked_for():
    metadata = read(file([array(8, 1, string(b"\xff"))])).metadata
    assert "a" in metadata and list(metadata) == ["a"]
    with pytest.raises(rushlight.Error, match="not UTF-8"):
        metadata["a"]


REFUSED = [
    ("not a GGUF file.*<!DO", b"<!DOCTYPE html>"),
    ("GGML, the format that GGUF replaced", b"tjgg\3\0\0\0"),
    ("version 1", file(version=1)),
    ("version 4", file(version=4)),
    ("big-endian", file(version=3 << 24)),
    ("tensors, and the limit is 65,536", file(counts=(2**63, 0))),
    ("keys, and the limit is 16,384", file(counts=(0, 2**40))),
    ("arrays, and the limit is 2,097,152", file([array(0, 2**62)])),
    ("ends inside its header", file([array(12, reader.MOST_ITEMS)])),
    ("ends inside its header", file([array(8, reader.MOST_ITEMS)])),
    ("ends inside its header", file([array(8, 2, struct.pack("<Q", 2**64 - 8))])),
    ("ends inside its header", file([key(b"a", 8, struct.pack("<Q", 2**64 - 1))])),
    ("neither numbers nor strings", file([array(9, 1)])),
    ("a has the unknown type 13", file([key(b"a", 13, b"")])),
    ("holds a twice", file([array(0, 0)] * 2)),
    ("holds t twice", file(tensors=[tensor(), tensor(offset=32)])),
    (r"named '\\x1b", file(tensors=[tensor(b"\x1b[2J")])),
    ("named 'aaa", file([array(0, 0, name=b"a" * 257)])),
    ("alignment is not", file([key(b"general.alignment", 4, bytes(4))])),
    ("alignment is not", file([key(b"general.alignment", 8, string(b"32"))])),
    ("5 axes", file(tensors=[tensor(sizes=(1,) * 5)])),
    ("unknown type 133, from a newer llama.cpp or a fork", file(tensors=[tensor(code=133)])),
    (r"Q4_K tensor t has the shape \[2, 128\]", file(tensors=[tensor(sizes=(128, 2), code=12)])),
    ("F32 tensor t has the shape", file(tensors=[tensor(sizes=(2**32, 2**32, 0))])),
    ("not aligned", file(tensors=[tensor(offset=4)])),
    ("t and u overlap", file(tensors=[tensor(sizes=(9,)), tensor(b"u", offset=32)])),
    ("cut off.*need 132 bytes, and it has 128", file(tensors=[tensor(sizes=(17,))])),
    ("cut off.*need 18,446", file(tensors=[tensor(offset=2**64 - 32)])),
]


@pytest.mark.parametrize(("message", "data"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_bad_file_is_refused_by_its_cause_in_little_memory(message, data):
    tracemalloc.start()
    try:
        with pytest.raises(rushlight.Error, match=message):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_cut_anywhere_is_refused():
    whole = file([array(8, 2, string(b"x") * 2), array(5, 1, bytes(4), b"b")], [tensor(sizes=(16,))])
    assert read(whole).metadata == {"a": ["x", "x"], "b": [0]}
    for size in range(len(whole)):
        with pytest.raises(rushlight.Error, match="download it again"):
            read(whole[:size])


def test_a_header_has_a_limit():
    with pytest.raises(rushlight.Error, match="limit of 64 MiB"):
        read(file([key(b"a", 8, struct.pack("<Q", 64 << 20))]) + bytes(64 << 20))


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutations_load_or_are_refused(count):
    for seed in gguf_fuzzing.seeds():
        gguf_fuzzing.load(seed)
        generator, loaded = random.Random(count), 0
        for _ in range(count):
            with contextlib.suppress(rushlight.Error):
                gguf_fuzzing.load(gguf_fuzzing.mutate(seed, generator))
                loaded += 1
        assert 0 < loaded < count
