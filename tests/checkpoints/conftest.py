"""A stand-in for the Hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

FILE = re.compile(r"/\w+/(?P<model>[\w-]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
LISTING = re.compile(r"/api/models/\w+/(?P<model>[\w-]+)(/revision/(?P<revision>[^/?]+))?(?P<file>)(\?.*)?")


class Hub(BaseHTTPRequestHandler):
    """Every model but `gated` and `unknown` holds the server's `folder`, and its `older` under the tag v1."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        asked = FILE.fullmatch(self.path) or LISTING.fullmatch(self.path)
        if asked is None:
            self.send_error(404)
            return b""
        commit = {"main": "a" * 40, "v1": "b" * 40}.get(asked["revision"] or "main", asked["revision"])
        status, code, data = self.answer(asked["model"], commit, unquote(asked["file"]))
        self.send_response(status)
        if status != 404 or not self.server.is_mirror:
            self.send_header("X-Error-Code", code)
            if code in ("", "EntryNotFound"):
                self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def answer(self, model, commit, file):
        folder = {"a" * 40: self.server.folder, "b" * 40: self.server.older}.get(commit)
        if model in ("gated", "unknown"):
            return (403, "GatedRepo", b"") if model == "gated" else (404, "RepoNotFound", b"")
        if folder is None:
            return 404, "RevisionNotFound", b""
        if not file:
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = {"id": model, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, "", json.dumps(listing).encode()
        path = folder / file
        return (200, "", path.read_bytes()) if path.is_file() else (404, "EntryNotFound", b"")

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(params=["hub", "mirror"])
def empty_hub(request, tmp_path, empty_cache, monkeypatch):
    """A mirror leaves out the headers by which the Hub says what is missing."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.older, server.requests = tmp_path / "main", tmp_path / "v1", []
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
