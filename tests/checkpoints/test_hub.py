"""Loading by name, from a stand-in for the Hub on the loopback interface."""

import io

import pytest
from huggingface_hub import constants

import rushlight
from rushlight.checkpoints.repository import open_repository
from rushlight.core import progress
from rushlight.llm.source import read_source
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def hub(empty_hub):
    write_checkpoint(empty_hub.folder, shards=2)
    return empty_hub


def test_a_cached_model_asks_the_network_nothing(hub):
    assert read_source("someone/tiny").tokenizer.template is not None
    assert hub.requests
    hub.requests.clear()
    assert read_source("someone/tiny").defaults.stop_ids == {2}
    assert hub.requests == []


def test_each_revision_keeps_its_own_files(hub, monkeypatch):
    write_checkpoint(hub.older, eos_token_id=3)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for revision, stop in [("v1", 3), (None, 2), ("b" * 40, 3), ("main", 2)]:
            assert open_repository("someone/tiny", revision).json("config.json")["eos_token_id"] == stop


@pytest.mark.parametrize(
    ("revision", "message"),
    [("v2", "no (such model or )?revision"), ("", "must name"), (1, "must name"), ("a/../b", "must name")],
)
def test_a_wrong_revision_is_named(hub, revision, message):
    with pytest.raises(rushlight.Error, match=message):
        open_repository("someone/tiny", revision).find("config.json")


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(rushlight.Error, match="leave it out for a folder"):
        open_repository(tmp_path, "main")


def test_offline_a_downloaded_model_loads_and_another_names_the_network(hub, monkeypatch):
    for path in hub.folder.iterdir():
        assert open_repository("someone/tiny").find(path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_source("someone/tiny").tokenizer is not None
    with pytest.raises(rushlight.Error, match=r"someone/other.*not cached.*network"):
        read_source("someone/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/gated", "gated: accept its terms.*HF_TOKEN"),
        ("someone/unknown", "no such model"),
        ("./absent", "no such folder; check the path"),
        ("absent.pte", "no such file"),
    ],
)
def test_a_model_that_cannot_be_had_gives_the_cause(hub, name, message):
    with pytest.raises(rushlight.Error, match=message):
        read_source(name)


def test_offline_an_unfinished_download_names_the_network(hub, monkeypatch):
    open_repository("someone/tiny").find("config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(rushlight.Error, match=r"safetensors.*network"):
        read_source("someone/tiny")


def test_a_refused_architecture_downloads_no_weights(hub):
    (hub.folder / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(rushlight.Error, match="unheard_of"):
        read_source("someone/tiny")
    assert not any("safetensors" in request for request in hub.requests)


def test_a_terminal_sees_progress(hub, device, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    rushlight.LLM("someone/tiny", context=4, device=device).close()
    assert all(word in terminal.getvalue() for word in ("safetensors", "Quantising", "Loading"))
