"""Finding a GGUF model: a file, its parts, or a quantisation in a folder or on the Hub."""

import os
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

import rushlight
from rushlight.checkpoints.gguf_files import holds_only_gguf, is_gguf, open_gguf
from rushlight.checkpoints.repository import open_repository
from tests.support.gguf_files import Writer

PUBLISHED = {
    "Q4_K": "tiny-Q4_K.gguf",
    "q4_k_m": "tiny-Q4_K_M.gguf",
    "Q4_K_XL": "tiny-Q4_K_XL.gguf",
    "UD-Q4_K_XL": "tiny-UD-Q4_K_XL.gguf",
    "IQ4_XS": "tiny.i1-IQ4_XS.gguf",
    "Q4_0": "tiny-f16-q4_0.gguf",
    "BF16": "tiny-bf16.GGUF",
    "F16": "tiny.F16.gguf",
    "Q8_0": "Q8_0/tiny.gguf",
    "mxfp4_moe": "tiny-MXFP4_MOE.gguf",
    "tiny-Q2_K.gguf": "tiny-Q2_K.gguf",
    "tiny-Q2_K-draft.gguf": "tiny-Q2_K-draft.gguf",
}
BESIDE = ["mmproj-F16.gguf", "tiny.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf"]


def write(folder, file, tensors=3, parts=1):
    """Its metadata says which file it is."""
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    writer = Writer(folder / file, "llama", split_max_tensors=tensors // parts if parts > 1 else 0)
    writer.add_name(file)
    for number in range(tensors):
        writer.add_tensor(f"t{number}", np.full(2, number, np.float32))
    return writer.finish()


def values(gguf):
    return {name: tensor.data.view(np.float32)[0] for name, tensor in gguf.tensors.items()}


def downloads(hub):
    return {request.rpartition("/")[2] for request in hub.requests if "/resolve/" in request}


@pytest.fixture
def hub(empty_hub):
    for file in [*PUBLISHED.values(), *BESIDE]:
        write(empty_hub.folder, file)
    write(empty_hub.folder, "Q6_K/tiny-Q6_K.gguf", parts=3)
    (empty_hub.folder / "config.json").write_text("{}")
    return empty_hub


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("a-0.5B.gguf", "a-0.5B"),
        ("A.GGUF", "A"),
        ("sha256-0f", "sha256-0f"),
        pytest.param("a:b.1", "a:b.1", marks=pytest.mark.skipif(os.name == "nt", reason="It names a drive.")),
    ],
)
def test_a_file_is_known_by_its_suffix_or_its_first_bytes(file, name, tmp_path, monkeypatch):
    path = write(tmp_path, file)
    monkeypatch.chdir(tmp_path)
    for model in (path, str(path), file):
        gguf = open_gguf(model)
        assert is_gguf(model) and values(gguf) == {"t0": 0, "t1": 1, "t2": 2}
        assert (gguf.name, gguf.identity, gguf.metadata["general.name"]) == (name, str(path), file)
    write(tmp_path, file, tensors=4)
    assert open_gguf(path).stamps != gguf.stamps


def test_other_models_are_not_taken_for_gguf(tmp_path):
    write(tmp_path, "beside.gguf")
    (tmp_path / "model.safetensors").write_bytes(b"x")
    others = [
        tmp_path,
        tmp_path / "model.safetensors",
        "owner/repo",
        "a.pte",
        r"C:\a",
        "",
        "\0",
        "a" * 9999,
        3,
    ]
    assert not any(map(is_gguf, others))
    assert all(map(is_gguf, ["absent.gguf", "owner/repo:Q4_K_M", f"{tmp_path}:beside.gguf"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_a_file_that_never_arrived_is_explained(content, message, tmp_path):
    if content is not None:
        (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(rushlight.Error, match=message):
        open_gguf(tmp_path / "a.gguf")


def test_any_part_opens_the_whole(tmp_path):
    first = write(tmp_path, "tiny.gguf", parts=3)
    parts = sorted(tmp_path.iterdir())
    for model in [*parts, tmp_path]:
        gguf = open_gguf(model)
        assert is_gguf(model) and values(gguf) == {"t0": 0, "t1": 1, "t2": 2}
        assert (gguf.name, gguf.identity, gguf.paths, len(gguf.stamps)) == ("tiny", str(first), parts, 3)
        assert gguf.metadata["general.name"] == "tiny.gguf"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts, _: parts[1].unlink(), "00002-of-00003.gguf, there is no such file"),
        (lambda parts, _: parts[2].write_bytes(parts[2].read_bytes()[:-30]), "00003.gguf, it is cut off"),
        (lambda parts, _: shutil.copy(parts[2], parts[1]), "00002-of-00003.gguf is part 3 of 3"),
        (lambda parts, others: shutil.copy(others[2], parts[2]), "do not hold the tensors"),
        (lambda parts, others: shutil.copy(others[1], parts[1]), "t2 is in more than one part"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(spoil, message, tmp_path):
    first = write(tmp_path, "a.gguf", parts=3)
    write(tmp_path, "b.gguf", tensors=6, parts=3)
    spoil(sorted(tmp_path.glob("a*")), sorted(tmp_path.glob("b*")))
    with pytest.raises(rushlight.Error, match=message):
        open_gguf(first)


@pytest.mark.parametrize(
    ("name", "message"), [("b.gguf", "part 1 of 3; keep the parts"), ("b-00001-of-99999.gguf", "to 1,024")]
)
def test_a_renamed_part_is_not_taken_for_the_whole(name, message, tmp_path):
    with pytest.raises(rushlight.Error, match=message):
        open_gguf(write(tmp_path, "a.gguf", parts=3).rename(tmp_path / name))


def test_each_name_downloads_its_own_file_alone(hub):
    for name, file in PUBLISHED.items():
        hub.requests.clear()
        gguf = open_gguf(f"someone/tiny:{name}")
        assert (gguf.metadata["general.name"], gguf.identity) == (file, f"someone/tiny:{file}")
        assert downloads(hub) == {file.rpartition("/")[2]}
        assert open_gguf(f"{hub.folder}:{name}").paths == [hub.folder / file]


def test_parts_download_once_and_then_need_no_network(hub, monkeypatch):
    first = open_gguf("someone/tiny:Q6_K")
    assert downloads(hub) == {f"tiny-Q6_K-0000{n}-of-00003.gguf" for n in (1, 2, 3)}
    first.paths[2].unlink()  # As an interrupted download leaves it.
    assert len(open_gguf("someone/tiny:Q6_K").tensors) == 3
    hub.requests.clear()
    again = open_gguf("someone/tiny:q6_k")
    assert (again.name, again.identity, again.stamps) == ("tiny-Q6_K", first.identity, first.stamps)
    assert hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(open_gguf("someone/tiny:Q6_K").tensors) == 3
    with pytest.raises(rushlight.Error, match=r"network.*These are cached: Q6_K$"):
        open_gguf("someone/tiny:Q8_0")


EVERY = "BF16, F16, IQ4_XS, MXFP4_MOE, Q4_0, Q4_K, Q4_K_M, Q4_K_XL, Q6_K, Q8_0, UD-Q4_K_XL, tiny-Q2_K-draft"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("someone/tiny:Q4", f"no quantisation 'Q4'; name one as someone/tiny:NAME, from {EVERY}"),
        ("someone/tiny", f"several GGUF models; .* from {EVERY}"),
        ("someone/tiny:Q2_K", r"several GGUF models; .* from tiny-Q2_K-draft.gguf, tiny-Q2_K.gguf$"),
        ("someone/unknown:Q4_0", "no such model"),
        ("someone/gated:Q4_0", "gated"),
    ],
)
def test_a_name_that_picks_no_one_model_lists_them(hub, model, message):
    open_gguf("someone/tiny:Q4_K")
    hub.requests.clear()
    with pytest.raises(rushlight.Error, match=message):
        open_gguf(model)
    assert not downloads(hub)


def test_a_repositorys_only_model_needs_no_name(empty_hub):
    for file in ["tiny.gguf", *BESIDE]:
        write(empty_hub.folder, file)
    for _ in range(2):
        empty_hub.requests.clear()
        assert holds_only_gguf(open_repository("someone/tiny"))
        assert open_gguf("someone/tiny").name == "tiny"
    assert empty_hub.requests == []


def test_a_checkpoint_outranks_the_gguf_files_beside_it(hub):
    (hub.folder / "model.safetensors").write_bytes(b"x")
    open_gguf("someone/tiny:Q4_K")
    assert not holds_only_gguf(open_repository("someone/tiny"))
    assert not holds_only_gguf(open_repository("someone/unknown"))


def test_a_revision_has_its_own_quantisations(hub):
    write(hub.older, "older-Q4_K.gguf")
    for revision, name in [("v1", "older-Q4_K"), (None, "tiny-Q4_K")] * 2:
        assert open_gguf("someone/tiny:Q4_K", revision).name == name
    with pytest.raises(rushlight.Error, match="leave it out for a file"):
        open_gguf(hub.older / "older-Q4_K.gguf", "v1")
