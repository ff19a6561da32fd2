"""Bundles run natively, stay readable, and are refused by name when they are damaged."""

import contextlib
import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.bundle import bundle_plans
from rushlight.api.model import Model
from rushlight.plan import schema
from rushlight.plan.bundle import Bundle, write_bundle
from rushlight.plan.bundle.manifest import VERSION
from rushlight.plan.integers import Instruction
from rushlight.plan.profile import BASELINE, FAST, INTEGER
from rushlight.plan.records import from_json, to_json
from tests.support import bundle_fuzzing
from tests.support.bundles import (
    STORED,
    check_flow,
    check_sample,
    edit_manifest,
    flow_model,
    replace_plan,
    sample_model,
)
from tests.support.graphs import graph_of, weight
from tests.support.integer_vectors import VECTORS, reporting_plan


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED[-1], tmp_path / "a bündle")


def check_natively(folder, device):
    with rushlight.load(folder, device=device) as program:

        def execute(method, inputs, outputs):
            return program.load_method(method).execute(inputs, outputs)

        check_sample(execute, program.reset, rushlight.Error)


def test_a_fresh_bundle_runs(tmp_path, device):
    bundle_plans(sample_model().compile, tmp_path / "site")
    check_natively(str(tmp_path / "site"), device)


def test_every_format_so_far_has_a_stored_sample():
    assert [Bundle(stored).manifest.version for stored in STORED] == list(range(1, VERSION + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_sample_runs(stored, device, gpu_kernels):
    check_natively(stored, device)
    check_natively(stored, gpu_kernels)


def test_a_bundle_has_the_lowest_format_that_it_needs(tmp_path):
    for version, model in enumerate((sample_model(), flow_model()), start=1):
        write_bundle(tmp_path / "site", [model.compile(BASELINE)], {})
        assert Bundle(tmp_path / "site").manifest.version == version


def test_a_stored_flow_runs(device, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_LOOP_LIMIT", "200")
    with rushlight.load(STORED[1], device=device) as program:
        check_flow(lambda name, x: program.load_method(name).execute(x), program.manual_seed, rushlight.Error)


def test_a_plan_survives_storage():
    plan, _ = flow_model().compile(BASELINE)
    stored = from_json(schema.Plan, to_json(plan))
    assert stored == plan


def test_a_plan_asks_only_for_the_features_that_its_shaders_use():
    def asked(function, rows):
        profile = Model({"forward": graph_of(function, (rows, 64))}).compile(INTEGER)[0].profile
        return profile.f16, profile.subgroups, profile.integer_dots

    assert asked(lambda x: ir.linear(x, weight("int4", 8, 64)), 1) == (False, True, False)
    assert asked(lambda x: ir.linear(x, weight("int4", 8, 64)), 40) == (False, False, False)


def test_the_best_plan_that_the_device_meets_is_chosen(folder):
    def chosen(profile):
        return Bundle(folder).best_plan(profile)[0].profile.name

    assert chosen(replace(FAST, name="native", invocations=1024)) == "fast"
    assert chosen(replace(FAST, subgroups=False)) == chosen(replace(FAST, invocations=128)) == "baseline"
    assert chosen(replace(FAST, software=True)) == "software"
    with pytest.raises(rushlight.Error, match="limits are below those of every plan"):
        chosen(replace(BASELINE, binding_bytes=1 << 20))


def test_integer_programs_give_the_shared_results(tmp_path, device):
    write_bundle(tmp_path / "site", [(reporting_plan(), {})], {})
    with rushlight.load(tmp_path / "site", device=device) as program:
        for vector in VECTORS:
            with pytest.raises(rushlight.Error, match=f"={vector['result']};"):
                program.load_method(vector["name"]).execute([vector["symbols"]])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def each(pattern, action):
    return lambda folder: [action(path) for path in folder.glob(pattern)]


def manifest(change):
    return lambda folder: edit_manifest(folder, change)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (each("*.json", lambda path: path.unlink()), "is not a bundle"),
        (each("*.json", lambda path: path.write_text("<html>")), "not well-formed JSON"),
        (each("*.json", lambda path: path.write_text("[" * 100_000)), "not well-formed JSON"),
        (each("weights/*", lambda path: path.unlink()), r"\.bin: it is missing"),
        (each("weights/*", flip_a_bit), r"\.bin: it is damaged"),
        (each("plans/*", flip_a_bit), r"\.json: it is damaged"),
        (manifest(lambda m: m.update(version=VERSION + 1, plans="other")), "upgrade Rushlight"),
        (manifest(lambda m: m["chunks"][0].update(sha256="../../secret")), "not SHA-256"),
        (manifest(lambda m: m["chunks"][0].update(size=16)), "outside its chunks"),
        (manifest(lambda m: m["weights"].popitem()), "weights are absent"),
        (manifest(lambda m: m.update(chunks=[7])), "manifest.chunks is missing or of the wrong type"),
    ],
)
def test_damage_is_named_and_leaks_nothing(folder, device, damage, reason):
    before = device.stats.live_bytes
    damage(folder)
    with pytest.raises(rushlight.Error, match=reason):
        rushlight.load(folder, device=device)
    assert device.stats.live_bytes <= before


def test_a_chain_of_squarings_is_refused(folder):
    plan = reporting_plan()
    method = replace(plan.methods["constant"], program=tuple(Instruction("mul", i, i) for i in range(64)))
    replace_plan(folder, to_json(replace(plan, methods={"forward": method})))
    with pytest.raises(rushlight.Error, match="can grow without limit"):
        Bundle(folder).best_plan(BASELINE)


def test_fields_from_a_later_release_are_ignored(folder, device):
    plan = json.loads(to_json(Bundle(folder).best_plan(BASELINE)[0]))
    replace_plan(folder, json.dumps(plan | {"hint": 1}).encode())
    edit_manifest(folder, lambda m: m.update(note="later"))
    check_natively(folder, device)


@pytest.mark.parametrize("option", [{"kv_cache": "f32"}, {"precision": "f16"}, {"data": "weights.ptd"}])
def test_options_that_a_bundle_cannot_honour_are_refused(folder, option):
    with pytest.raises(rushlight.Error, match="compiled already"):
        rushlight.load(folder, **option)


def test_any_mutation_gives_a_plan_or_an_error(tmp_path):
    target, generator, outcomes = bundle_fuzzing.Target(tmp_path / "bundle"), random.Random(0), set()
    for seed in target.seeds * 300:
        try:
            outcomes.add(target.read(bundle_fuzzing.mutate(seed, generator)))
        except rushlight.Error as error:
            outcomes.add(str(error).rpartition(": ")[2])
    assert None in outcomes and len(outcomes) > 30


def test_a_mutated_plan_that_is_valid_cannot_crash_the_executor(tmp_path, device):
    target, generator, results = bundle_fuzzing.Target(tmp_path / "bundle"), random.Random(1), []
    with rushlight.load(target.folder, device=device):  # Keeps its pipelines for the others.
        for _ in range(200):
            target.install(bundle_fuzzing.mutate(target.seeds[1], generator))
            with (
                contextlib.suppress(rushlight.Error),
                rushlight.load(target.folder, device=device) as program,
            ):
                for name, method in program._executable.plan.methods.items():
                    results += program.load_method(name).execute(bundle_fuzzing.zeros_for(method))
    assert sum(isinstance(result, np.ndarray) for result in results) > 100
