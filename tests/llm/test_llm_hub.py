"""Loading by name, from a stand-in for the Hub on the loopback interface."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import rushlight
from rushlight.checkpoints.repository import open_repository
from rushlight.core import progress
from rushlight.llm.source import read_source
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import output_of


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        _, _, model, *_, file = self.path.split("/")
        path = self.server.folder / file
        status, code = {"gated": (403, "GatedRepo"), "unknown": (404, "RepoNotFound")}.get(
            model, (200, "") if path.is_file() else (404, "EntryNotFound")
        )
        data = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        if status != 404 or not self.server.is_mirror:
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, empty_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = write_checkpoint(tmp_path / "model", shards=2), []
        server.is_mirror = request.param == "mirror"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def test_a_cached_model_asks_the_network_nothing(hub):
    assert read_source("someone/tiny").tokenizer.template is not None
    assert hub.requests
    hub.requests.clear()
    assert read_source("someone/tiny").defaults.stop_ids == {2}
    assert hub.requests == []


def test_a_cached_model_does_not_even_import_the_client(hub):
    read_source("someone/tiny")
    script = """
import sys
from rushlight.llm.source import read_source
print(read_source("someone/tiny").name, "huggingface_hub.file_download" in sys.modules)
"""
    places = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": constants.ENDPOINT}
    assert output_of("-c", script, **places) == "tiny False\n"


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
    (hub.folder / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(rushlight.Error, match="gpt2"):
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
