"""Progress, cancelling and the cache; and each way to fail, as the bundle's own page shows it."""

import shutil
import uuid

import pytest
from playwright.sync_api import expect

from rushlight.api.bundle import bundle_plans
from rushlight.plan.bundle import Bundle, write_bundle, writer
from rushlight.plan.bundle.manifest import VERSION
from tests.support import bundles
from tests.support.browser import Played, PlayerError
from tests.support.bundles import edit_manifest, sample_model
from tests.support.integer_vectors import reporting_plan

KEEP_DEVICES = """{
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (wanted) {
    devices.push(await requestDevice.call(this, wanted));
    return devices.at(-1);
  };
  globalThis.devices = [];
}"""
CACHED = "async () => (await (await caches.open((await caches.keys())[0])).keys()).map(({ url }) => url)"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHUNK_BYTES", 64)
        bundle_plans(sample_model().compile, folder)
    return folder


@pytest.fixture
def folder(site, sample):
    site.requests.clear()
    return shutil.copytree(sample, site.root / f"a bündle {uuid.uuid4()}")


def fetched_chunks(site):
    return [path for path in site.requests if "/weights/" in path]


def visit_after(script, page, site, folder):
    """Visit the bundle's page with a script that runs before its own."""
    (folder / "before.js").write_text(script)
    with (folder / "index.html").open("a") as html:
        html.write('<script src="before.js"></script>')
    page.goto(f"{site.url}/{folder.name}/")


def shown_error(page):
    page.wait_for_selector("#error:visible")
    return page.inner_text("#error")


def test_the_page_runs_a_method(page, site, folder):
    page.goto(f"{site.url}/{folder.name}/")
    page.get_by_label("Shape").first.fill("1, 8")
    page.get_by_label("Values").last.fill("9 0")
    page.click("#run")
    page.wait_for_selector("#outputs pre")
    assert page.locator("#outputs pre").all_inner_texts()[1:] == ["27, 28, 29, 0, 1, 2", "10, 1"]
    page.get_by_label("Values").last.fill("10")
    page.click("#run")
    assert "Input 1 holds the index 10" in shown_error(page)


def test_progress_rises_to_its_totals_at_the_default_limits(page, folder):
    page.evaluate(KEEP_DEVICES)
    script = """async (folder) => {
      const reports = [];
      await (await import("/rushlight.js")).load(folder, { onProgress: (report) => reports.push(report) });
      return reports;
    }"""
    reports = page.evaluate(script, folder.name)
    for done, total in (("bytes", "totalBytes"), ("pipelines", "totalPipelines")):
        counts = [report[done] for report in reports]
        assert counts == sorted(counts) and counts[0] == 0 and len(set(counts)) > 3
        assert {report[total] for report in reports} == {counts[-1]}
    assert page.evaluate("devices[0].limits.maxStorageBuffersPerShaderStage") == 8
    assert page.evaluate("devices[0].limits.maxStorageBufferBindingSize") == 128 << 20


@pytest.mark.parametrize("moment", ["true", "report.bytes > 0", "report.pipelines > 0"])
def test_a_cancelled_load_frees_its_device(page, folder, moment):
    page.evaluate(KEEP_DEVICES)
    script = f"""async (folder) => {{
      const {{ load }} = await import("/rushlight.js");
      const controller = new AbortController();
      const onProgress = (report) => {moment} && controller.abort("enough");
      const reason = await load(folder, {{ onProgress, signal: controller.signal }}).catch(String);
      return [reason, (await devices[0].lost).reason];
    }}"""
    assert page.evaluate(script, folder.name) == ["enough", "destroyed"]
    assert Played(page, folder.name).execute([], "peek")[0].tolist() == bundles.START.tolist()


def test_a_second_visit_fetches_no_weights(page, site, folder):
    for expected in (len(Bundle(folder).manifest.chunks), 0):
        site.requests.clear()
        page.goto(f"{site.url}/{folder.name}/")
        page.select_option("#method", "peek")
        page.click("#run")
        expect(page.locator("#outputs pre").first).to_have_text("1, 2, 3, 4", timeout=60_000)
        assert len(fetched_chunks(site)) == expected


def test_the_cache_mends_itself_and_forgets_an_earlier_bundle(page, site, folder):
    Played(page, folder.name)
    chunk = next(url for url in page.evaluate(CACHED) if "/weights/" in url)
    page.evaluate(
        "async (url) => (await caches.open((await caches.keys())[0])).put(url, new Response('x'))", chunk
    )
    site.requests.clear()
    Played(page, folder.name)
    assert [site.url + path for path in fetched_chunks(site)] == [chunk]
    write_bundle(folder, [(reporting_plan(), {})], {})
    Played(page, folder.name)
    assert len(page.evaluate(CACHED)) == 1


def test_the_cache_is_optional(page, folder):
    Played(page, folder.name, cache=False)
    assert page.evaluate("caches.keys()") == []
    page.evaluate(
        "() => { Cache.prototype.put = () => Promise.reject(new DOMException('', 'QuotaExceededError')) }"
    )
    assert Played(page, folder.name).profile


def first_chunk(folder):
    return min((folder / "weights").iterdir())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: first_chunk(folder).unlink(), ".bin is missing (HTTP 404)"),
        (lambda folder: first_chunk(folder).write_bytes(bytes(64)), ".bin is damaged"),
        (lambda folder: (folder / "rushlight.json").write_text("<html>"), "is not a bundle's manifest"),
        (
            lambda folder: edit_manifest(folder, lambda m: m.update(version=VERSION + 1)),
            f"reads up to {VERSION};",
        ),
        (lambda folder: edit_manifest(folder, lambda m: m["weights"].popitem()), "lacks a weight"),
    ],
)
def test_the_page_shows_damage(page, site, folder, damage, reason):
    damage(folder)
    page.goto(f"{site.url}/{folder.name}/")
    assert reason in shown_error(page)


OUT_OF_MEMORY = """
  const { pushErrorScope, popErrorScope } = GPUDevice.prototype;
  const filters = [];
  GPUDevice.prototype.pushErrorScope = function (filter) {
    filters.push(filter);
    pushErrorScope.call(this, filter);
  };
  GPUDevice.prototype.popErrorScope = function () {
    const report = popErrorScope.call(this);
    return filters.pop() === "out-of-memory" ? Promise.resolve(new GPUOutOfMemoryError("")) : report;
  };
"""
LOST_WHILE_LOADING = f"{KEEP_DEVICES} GPUQueue.prototype.writeBuffer = () => devices[0].destroy();"


@pytest.mark.parametrize(
    ("browser_fault", "reason"),
    [
        ("delete Navigator.prototype.gpu", "This browser has no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null", "WebGPU found no GPU"),
        (OUT_OF_MEMORY, "Too little GPU memory"),
        (LOST_WHILE_LOADING, "The GPU was lost"),
    ],
    ids=["no WebGPU", "no adapter", "no memory", "lost"],
)
def test_the_page_shows_what_the_browser_lacks(page, site, folder, browser_fault, reason):
    visit_after(browser_fault, page, site, folder)
    assert reason in shown_error(page)


def test_a_device_lost_during_a_call_gives_no_result(page, site, folder):
    visit_after(KEEP_DEVICES, page, site, folder)
    page.wait_for_selector("#run:visible")
    page.evaluate("() => { GPUQueue.prototype.submit = () => devices[0].destroy() }")
    for _ in range(2):
        page.click("#run")
        assert "The GPU was lost" in shown_error(page)
        assert not page.inner_text("#outputs")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"memoryLimit": 100}, "memory: too little GPU memory: the model needs"),
        ({"profile": "other"}, 'unsupported: .* "other" of the bundle, which has software, fast, baseline'),
    ],
)
def test_options_that_cannot_be_met_fetch_no_weights(page, site, folder, options, reason):
    with pytest.raises(PlayerError, match=reason):
        Played(page, folder.name, **options)
    assert not fetched_chunks(site)


@pytest.mark.parametrize(("features", "chosen"), [(["subgroups"], "fast"), (["shader-f16"], "baseline")])
def test_a_gpu_gets_the_best_plan_that_it_meets(page, site, folder, features, chosen):
    pretend = """(features) => {
      Object.defineProperty(GPUAdapter.prototype, "features", { value: new Set(features) });
      Object.defineProperty(GPUAdapter.prototype, "info", { value: { isFallbackAdapter: false } });
    }"""
    page.evaluate(pretend, features)
    with pytest.raises(PlayerError, match="memory"):
        Played(page, folder.name, memoryLimit=1)
    digest = next(p.file.sha256 for p in Bundle(folder).manifest.plans if p.profile.name == chosen)
    assert [digest in path for path in site.requests if "/plans/" in path] == [True]
