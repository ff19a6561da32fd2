"""Headless browsers, a static server on loopback, and a bundle driven through the player from Python."""

import base64
import contextlib
import functools
import http.server
import math
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from playwright.sync_api import sync_playwright

import rushlight
from rushlight.plan.bundle import Bundle

_BRIDGE = Path(__file__).with_name("bridge.js")
# Generous, since a software adapter compiles slowly on a busy machine.
PATIENCE_MS = 300_000


def _chromium(playwright):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    return playwright.chromium.launch(
        executable_path=_program("chromium", "chromium-browser", "google-chrome"),
        args=["--enable-unsafe-webgpu", "--disable-quic", *quiet],
    )


def _firefox(playwright):
    """The system's own Firefox, driven through WebDriver BiDi. Without DNS it reaches only our server."""
    preferences = {
        "dom.webgpu.enabled": True,
        "gfx.webgpu.ignore-blocklist": True,
        "network.dns.disabled": True,
        "network.trr.mode": 5,  # No DNS over HTTPS either.
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "datareporting.healthreport.uploadEnabled": False,
        "datareporting.policy.dataSubmissionEnabled": False,
        "toolkit.telemetry.enabled": False,
        "toolkit.telemetry.unified": False,
    }
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=_program("firefox-esr", "firefox"),
        firefox_user_prefs=preferences,
    )


def _program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"these tests need one of {', '.join(names)} on PATH: apt-get install {names[0]}"
    return path


@contextlib.contextmanager
def open_page(browser_name):
    """A page in a new profile of "chromium" or "firefox"."""
    with sync_playwright() as playwright:
        browser = {"chromium": _chromium, "firefox": _firefox}[browser_name](playwright)
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


class _Handler(http.server.SimpleHTTPRequestHandler):
    """A host with no special headers."""

    def send_head(self):
        self.server.requests.append(self.path)
        return super().send_head()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(root: Path):
    """Gives `.root`, its `.url`, and the paths of the `.requests` so far."""
    shutil.copy(_BRIDGE, root)
    shutil.copy(Path(rushlight.__file__).parent / "player" / "rushlight.js", root)
    (root / "blank.html").write_text("<!doctype html><link rel=icon href=data:,>")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Handler, directory=root)
    ) as server:
        server.requests = []
        server.handle_error = lambda *_: None  # A cancelled download breaks its pipe.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(
                root=root, url=f"http://127.0.0.1:{server.server_port}", requests=server.requests
            )
        finally:
            server.shutdown()


class PlayerError(Exception):
    def __init__(self, failure):
        super().__init__(f"{failure['kind']}: {failure['message']}")


class Played:
    """A bundle that the player has loaded in a page of the same site. It takes and gives NumPy arrays."""

    def __init__(self, page, folder, **options):
        self._page = page
        self.profile, self.method_names = self._ask("load", f"/{folder}", options)
        self.last_run = []

    def execute(self, inputs, method="forward", **options):
        """An input that is a dict goes to the player as it is."""
        given = [x if isinstance(x, dict) else _packed(np.asarray(x)) for x in inputs]
        results, ran = self._ask("execute", method, given, options)
        self.last_run = [(dispatch["kernel"], dispatch["route"]) for dispatch in ran]
        return [_unpacked(x) if isinstance(x, dict) else x for x in results]

    def recorded(self):
        """The label and the grid of each dispatch that WebGPU itself was given by the latest call."""
        return [tuple(dispatch) for dispatch in self._ask("recorded")]

    def reset(self):
        self._ask("reset")

    def manual_seed(self, seed):
        self._ask("manualSeed", seed)

    def close(self):
        self._ask("close")

    def _ask(self, action, *arguments):
        script = "async (request) => (await import('/bridge.js')).answer(...request)"
        reply = self._page.evaluate(script, [action, *arguments])
        if "failure" in reply:
            raise PlayerError(reply["failure"])
        return reply["result"]


def _packed(array):
    shape, array = array.shape, as_played(array)
    kind = "BigInt64" if array.dtype == np.int64 else array.dtype.name.capitalize()
    return {
        "kind": f"{kind}Array",
        "bytes": base64.b64encode(array.tobytes()).decode(),
        "shape": list(shape),
    }


def _unpacked(tensor):
    dtype = tensor["kind"].removesuffix("Array").removeprefix("Big").lower()
    flat = np.frombuffer(base64.b64decode(tensor["bytes"]), dtype)
    return (
        flat.reshape(*tensor["shape"], 2)
        if flat.size > math.prod(tensor["shape"])
        else flat.reshape(tensor["shape"])
    )


def as_played(array):
    """An array as the player gives it: JavaScript has none for bool, bfloat16 or complex."""
    if np.iscomplexobj(array):
        return np.stack([array.real, array.imag], -1)
    return array.astype({"bool": "uint8", "bfloat16": "float32"}.get(array.dtype.name, array.dtype))


def assert_tint_compiles(page, folder):
    """Every shader of a bundle's plans, but those that enable a feature which the adapter lacks."""
    bundle = Bundle(folder)
    shaders = {shader for stored in bundle.manifest.plans for shader in bundle.read_plan(stored)[0].shaders}
    script = """async (shaders) => {
      const adapter = await navigator.gpu.requestAdapter();
      const requiredFeatures = ["shader-f16", "subgroups"].filter((name) => adapter.features.has(name));
      const device = await adapter.requestDevice({ requiredFeatures });
      const problems = [];
      for (const [kernel, code] of shaders) {
        if (/enable f16/.test(code) && !device.features.has("shader-f16")) continue;
        if (/enable subgroups/.test(code) && !device.features.has("subgroups")) continue;
        const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
        for (const { type, message } of messages) if (type === "error") problems.push([kernel, message]);
      }
      device.destroy();
      return problems;
    }"""
    problems = page.evaluate(script, [[shader.kernel, shader.source] for shader in shaders])
    assert not problems, problems
