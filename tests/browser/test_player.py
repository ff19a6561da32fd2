"""The player runs a plan as the native executor does."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.bundle import bundle_plans
from rushlight.api.model import Model
from rushlight.core.dtypes import DType
from rushlight.plan.bundle import write_bundle, writer
from rushlight.plan.integers import Instruction
from rushlight.plan.profile import BASELINE, FAST, SOFTWARE
from tests.support import bundles
from tests.support.browser import PATIENCE_MS, Played, PlayerError, as_played
from tests.support.bundles import check_sample, rows, sample_model
from tests.support.integer_vectors import VECTORS, reporting_plan

IDS = np.array([9, 0])


@pytest.fixture(scope="module", autouse=True)
def sample(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHUNK_BYTES", 64)
        bundle_plans(sample_model().compile, site.root / "sample")
    return site.root / "sample"


def check_played(played):
    def execute(method, inputs, outputs):
        return played.execute(inputs, method, outputs=outputs)

    check_sample(execute, played.reset, PlayerError)


@pytest.mark.parametrize("profile", ["software", "baseline"])
def test_methods_state_shapes_and_refusals(page, profile):
    played = Played(page, "sample", profile=profile)
    assert (played.profile, played.method_names) == (profile, ["forward", "peek", "window", "extremes"])
    check_played(played)


def test_a_stored_flow_runs(page, site):
    shutil.copytree(bundles.STORED[1], site.root / "flow", dirs_exist_ok=True)
    played = Played(page, "flow")
    bundles.check_flow(
        lambda name, x: played.execute(x, name, loopLimit=120), played.manual_seed, PlayerError
    )
    script = """async () => {
      const program = await (await import("/rushlight.js")).load("/flow");
      const method = program.loadMethod("halve");
      const data = new Float32Array(2);
      const halve = (real, options) => method.execute([{ data: data.fill(real), shape: [1] }], options);
      const calls = [halve(100), halve(Infinity, { signal: AbortSignal.timeout(500) }), halve(3)];
      return Promise.all(calls.map((call) => call.then(([rounds]) => `${rounds.data}`, ({ name }) => name)));
    }"""
    assert page.evaluate(script) == ["7", "TimeoutError", "2"], "calls take turns, and a loop can be stopped"


def test_the_fast_plan_runs_as_far_as_the_adapter_allows(page, site):
    subgroups = page.evaluate("async () => (await navigator.gpu.requestAdapter()).features.has('subgroups')")
    plan = sample_model().compile(replace(FAST, subgroups=subgroups))
    write_bundle(site.root / "fast", [plan], {})
    check_played(Played(page, "fast", profile="fast"))


@pytest.mark.parametrize("stored", bundles.STORED, ids=lambda path: path.name)
def test_a_stored_sample_runs(page, site, stored):
    shutil.copytree(stored, site.root / stored.name)
    check_played(Played(page, stored.name))


def test_it_records_the_dispatches_of_the_native_executor(page, sample, monkeypatch):
    played = Played(page, "sample", profile="baseline")
    with rushlight.Device(profile="baseline") as device:
        gpu, launched, seen = device._gpu, [], set()
        gpu.profile, submit = BASELINE, gpu.submit_passes
        method = rushlight.load(sample, device=device).load_method("forward")
        monkeypatch.setattr(
            gpu, "submit_passes", lambda passes: (launched.extend(passes[0][0]), submit(passes))
        )
        for count, outputs in [(6, None), (1, None), (0, None), (2, [1]), (2, [])]:
            launched.clear()
            method.execute([rows(count), IDS], outputs)
            played.execute([rows(count), IDS], outputs=outputs)
            assert played.last_run == [(ran.kernel, ran.route) for ran in method.last_run.dispatches]
            assert played.recorded() == [(pipeline.label, x, y) for pipeline, _, x, y in launched]
            seen.add(tuple(played.last_run))
    assert len(seen) == 5


def test_integer_programs_give_the_shared_results(page, site):
    write_bundle(site.root / "integers", [(reporting_plan(), {})], {})
    played = Played(page, "integers")
    for vector in VECTORS:
        with pytest.raises(PlayerError, match=f"={vector['result']};"):
            played.execute([vector["symbols"]], vector["name"])


def test_every_dtype_goes_in_and_comes_out(page, site):
    dtypes = [dtype for dtype in DType if dtype is not DType.I4]
    arrays = [np.array([1.5, -7, 0] if t.is_float else [1, 100, 0]).astype(t.numpy) for t in dtypes]

    def forward(trace):
        flipped = [ir.flip(trace.input((3,), dtype), 0) for dtype in dtypes]
        return trace.finish([*flipped, *map(ir.constant, arrays)])

    write_bundle(site.root / "dtypes", [Model({"forward": ir.trace(forward)}).compile(SOFTWARE)], {})
    played = Played(page, "dtypes")
    for result, expected in zip(played.execute(arrays), [*(x[::-1] for x in arrays), *arrays], strict=True):
        np.testing.assert_array_equal(result, as_played(expected), strict=True)

    def call(dtype, data):
        given = [
            {"data": data, "shape": [3]} if t is dtype else x for t, x in zip(dtypes, arrays, strict=True)
        ]
        return played.execute(given)[dtypes.index(dtype)][::-1].tolist()

    assert call(DType.BF16, [1 + 2**-8, 1 + 3 * 2**-8, -np.inf]) == [1, 1 + 2**-6, -np.inf]
    assert call(DType.BOOL, [True, False, 1]) == [1, 0, 1]
    for dtype, wrong in [
        (DType.U8, 256),
        (DType.I32, 0.5),
        (DType.I64, 2**31),
        (DType.F16, 1e5),
        (DType.F32, "1"),
    ]:
        with pytest.raises(PlayerError, match=f"input: input {dtypes.index(dtype)} holds"):
            call(dtype, [0, 0, wrong])
    with pytest.raises(PlayerError, match=r"has 2 elements, but its shape \[3\] needs 3"):
        call(DType.F32, [0, 0])


def test_calls_may_overlap_and_feed_each_other(page):
    script = """async () => {
      const program = await (await import("/sample/rushlight.js")).load("/sample");
      const x = { data: [], shape: [0, 8] };
      const call = (data) => program.run([x, { data, shape: [2] }], { feed: [[2, 1]] });
      const calls = [call([0, 4]), call("fed"), call("fed")];
      return (await Promise.all(calls)).map((outputs) => [...outputs[1].data]);
    }"""
    assert page.evaluate(script) == [bundles.TABLE[[i, i + 4]].ravel().tolist() for i in range(3)]


@pytest.mark.parametrize(
    "options", [{"outputs": [3]}, {"outputs": [0.5]}, {"feed": [[0, 1]]}, {"feed": [[2, 5]]}]
)
def test_wrong_options_are_refused(page, options):
    with pytest.raises(PlayerError, match=r"input: outputs? "):
        Played(page, "sample").execute([rows(1), IDS], **options)


def test_long_work_is_cut_into_submissions(page, site):
    plan, weights = sample_model().compile(SOFTWARE)
    method = plan.methods["forward"]
    dear = tuple(replace(d, flops=len(method.symbols) + len(method.program)) for d in method.dispatches)
    method = replace(method, program=(*method.program, Instruction("const", 10**12, 0)), dispatches=dear)
    write_bundle(
        site.root / "long", [(replace(plan, methods={**plan.methods, "forward": method}), weights)], {}
    )
    played = Played(page, "long")
    check_played(played)
    page.evaluate("""() => {
      const { submit } = GPUQueue.prototype;
      globalThis.submissions = 0;
      GPUQueue.prototype.submit = function (work) { submissions += work.length; submit.call(this, work); };
    }""")
    played.execute([rows(2), IDS])
    assert page.evaluate("submissions") == len(played.last_run) > 1


def test_firefox_alone_is_polled_and_only_while_something_waits(page):
    """Firefox's timer is taken away: there, each wait ends only at a later submission."""
    script = """async () => {
      const pause = () => new Promise((resolve) => setTimeout(resolve, 50));
      const isFirefox = navigator.userAgent.includes("Firefox");
      const waits = [];
      let polls = 0;
      const { submit } = GPUQueue.prototype;
      GPUQueue.prototype.submit = function (work) {
        polls += !work.length;
        for (const end of waits.splice(0)) end();
        submit.call(this, work);
      };
      for (const [{ prototype }, name] of [[GPUBuffer, "mapAsync"], [GPUQueue, "onSubmittedWorkDone"]]) {
        const wait = prototype[name];
        prototype[name] = async function (...given) {
          await wait.apply(this, given);
          await (isFirefox ? new Promise((end) => waits.push(end)) : pause());
        };
      }
      const peek = (await (await import("/rushlight.js")).load("/sample")).loadMethod("peek");
      await peek.execute([], { outputs: [] });
      const [[state]] = await Promise.all([peek.execute([]), peek.execute([])]);
      const pollsAtTheEnd = polls;
      await pause();
      return [[...state.data], polls > 0 === isFirefox, polls - pollsAtTheEnd];
    }"""
    script = f"""() => Promise.race([
      ({script})(), new Promise((resolve) => setTimeout(resolve, {PATIENCE_MS}, "a wait never ended")),
    ])"""
    assert page.evaluate(script) == [bundles.START.tolist(), True, 0]


def test_it_works_in_a_worker(page, site):
    (site.root / "worker.js").write_text("""
      import { load } from "./sample/rushlight.js";
      const peek = (program) => program.loadMethod("peek").execute([]);
      load("./sample/").then(peek).then(postMessage, postMessage);
    """)
    script = """() => new Promise((resolve, reject) => {
      const worker = new Worker("/worker.js", { type: "module" });
      worker.onerror = reject;
      worker.onmessage = ({ data }) => resolve(data.message ?? [...data[0].data]);
    })"""
    assert page.evaluate(script) == bundles.START.tolist()


def test_a_closed_program_says_so(page):
    played = Played(page, "sample")
    played.close()
    for use in (played.reset, lambda: played.execute([], "peek")):
        with pytest.raises(PlayerError, match="device: the program is closed"):
            use()
