"""What a bundle holds, and what writing one may and may not replace."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight.api.bundle import bundle_plans
from rushlight.plan.bundle import Bundle, writer
from tests.support import bundles, programs
from tests.support.bundles import sample_model
from tests.support.cli import cli


@pytest.fixture(scope="module")
def program(device):
    with rushlight.load(programs.layer(), device=device) as loaded:
        yield loaded


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def assert_is_layer(folder, device):
    with rushlight.load(folder, device=device) as loaded:
        np.testing.assert_allclose(loaded(programs.rows()), programs.layer_result(programs.rows()), atol=1e-5)


def test_a_program_bundles_itself(program, device, tmp_path):
    program.bundle(tmp_path / "new" / "site")
    assert_is_layer(tmp_path / "new" / "site", device)


def test_the_command_takes_external_weights(device, tmp_path):
    (tmp_path / "model.pte").write_bytes(programs.layer(external=True))
    (tmp_path / "model.ptd").write_bytes(programs.layer_weights())
    outcome = cli("bundle", tmp_path / "model.pte", "--data", tmp_path / "model.ptd", "-o", tmp_path / "site")
    assert outcome.code == 0 and "http.server" in outcome.out
    assert_is_layer(tmp_path / "site", device)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["absent.pte"], "no such file"), (["absent.pte", "--context", "64"], "needs --tokenizer")],
)
def test_the_command_names_a_mistake_and_writes_nothing(arguments, reason, tmp_path):
    outcome = cli("bundle", *arguments, "-o", tmp_path / "site")
    assert outcome.code != 0 and reason in " ".join(outcome.err.split())
    assert not list(tmp_path.iterdir())


def test_plans_share_one_copy_of_the_weights_under_no_local_name(tmp_path):
    bundle_plans(sample_model().compile, tmp_path)
    manifest = Bundle(tmp_path).manifest
    assert [plan.profile.name for plan in manifest.plans] == ["software", "fast", "baseline"]
    size = bundles.WEIGHT.nbytes + bundles.TABLE.nbytes + bundles.START.nbytes
    assert [chunk.size for chunk in manifest.chunks] == [size]
    assert not any(b"someone" in data for data in contents(tmp_path).values())


def test_a_weight_may_span_chunks(program, device, tmp_path, monkeypatch):
    assert writer.CHUNK_BYTES < 25_000_000
    monkeypatch.setattr(writer, "CHUNK_BYTES", 48)
    program.bundle(tmp_path)
    assert [chunk.size for chunk in Bundle(tmp_path).manifest.chunks] == [48, 48, 48, 36]
    assert_is_layer(tmp_path, device)


def test_a_bundle_is_reproducible_and_needs_no_other_host(program, tmp_path):
    program.bundle(tmp_path / "first")
    program.bundle(tmp_path / "second")
    files = contents(tmp_path / "first")
    assert files == contents(tmp_path / "second")
    assert not [name for name, data in files.items() if re.search(rb"https?://(?!www.w3.org/)", data)]
    assert len(gzip.compress(files["rushlight.js"])) < 20_000


def test_an_earlier_bundle_is_replaced_whole(program, tmp_path):
    bundle_plans(sample_model().compile, tmp_path / "site")
    program.bundle(tmp_path / "site")
    program.bundle(tmp_path / "fresh")
    assert contents(tmp_path / "site") == contents(tmp_path / "fresh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "site"]


@pytest.mark.parametrize("was_bundle", [False, True])
@pytest.mark.parametrize("name", ["index.html", ".git/config", "weights/mine.bin", "rushlight.json"])
def test_nobody_else_s_file_is_lost(program, tmp_path, name, was_bundle):
    if was_bundle:
        program.bundle(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(rushlight.Error, match="will not replace"):
        program.bundle(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_and_the_working_directory_are_refused(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rushlight.Error, match="working directory"):
        program.bundle(".")
    Path("file").write_text("mine")
    with pytest.raises(rushlight.Error, match="it is a file"):
        program.bundle("file")
    with pytest.raises(rushlight.Error, match="cannot write"):
        program.bundle("file/site")
    for no_path in ("si\0te", 3):
        with pytest.raises(rushlight.Error, match="the path of a folder"):
            program.bundle(no_path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("step", ["write_bytes", "rename"])
def test_a_failure_leaves_the_earlier_bundle_and_nothing_else(program, tmp_path, monkeypatch, failure, step):
    bundle_plans(sample_model().compile, tmp_path / "site")
    before, original, calls = contents(tmp_path), getattr(Path, step), []

    def fail_the_second(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise failure
        return original(*arguments)

    monkeypatch.setattr(Path, step, fail_the_second)
    with pytest.raises((KeyboardInterrupt, rushlight.Error)):
        program.bundle(tmp_path / "site")
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 1


def test_a_loaded_bundle_says_how_to_copy_it(device, tmp_path):
    with (
        rushlight.load(bundles.STORED[-1], device=device) as loaded,
        pytest.raises(rushlight.Error, match="copy that folder"),
    ):
        loaded.bundle(tmp_path)
