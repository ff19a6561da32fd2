"""Plans that are kept on disk give what the compiler would, or are not used."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints import cache
from rushlight.core import code
from rushlight.llm import decoder, plans, source
from rushlight.plan.profile import BASELINE, FAST
from tests.support.checkpoints import CONFIG, random_tensors, write_checkpoint, write_json, write_tensors
from tests.support.cli import cli
from tests.support.processes import output_of

pytestmark = pytest.mark.usefixtures("empty_cache")


def planned(model, profile=BASELINE, lanes=None, **settings):
    made = source.read_source(model, **settings).compile(profile, lanes)
    weights = {key: np.concatenate(read()).tobytes() for key, read in made.weights.items()}
    return made.plan, made.layout, made.inputs, weights


def compiled(model, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "code_digest", lambda: None)
        return planned(model, **settings)


def recalled(model, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder.Checkpoint, "compile", lambda *_, **__: pytest.fail("It was compiled again."))
        return planned(model, **settings)


def kept_files(empty_cache):
    return sorted(empty_cache.glob("*.rushlight-plans/*"))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {"weights": "int4"}),
        ({"model_type": "qwen2", "tie_word_embeddings": True}, {"weights": "int8", "precision": "f16"}),
        ({"model_type": "qwen3", "intermediate_size": 71}, {"weights": "int4", "kv_cache": "f32"}),
        ({"model_type": "mistral", "sliding_window": 8}, {"profile": FAST}),
        ({"vocab_size": 2048}, {"profile": replace(BASELINE, binding_bytes=32768), "context": 8}),
    ],
    ids=["int4", "biases", "ragged rows", "sliding", "split weights"],
)
def test_a_kept_plan_and_its_bytes_are_the_compilers(config, settings, tmp_path):
    model = write_checkpoint(tmp_path / "model", tokenizer=False, **config)
    assert planned(model, **settings) == recalled(model, **settings) == compiled(model, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"context": 32}, {"kv_cache": "f32"}, {"weights": "int4"}, {"profile": FAST}, {"lanes": 2}],
    ids=str,
)
def test_each_setting_has_a_plan_of_its_own(model, settings):
    usual = planned(model)
    assert usual != planned(model, **settings) == compiled(model, **settings)
    assert recalled(model) == usual


def test_so_has_the_precision(tmp_path):
    model = write_checkpoint(tmp_path / "model", tokenizer=False, intermediate_size=72)
    assert planned(model) != planned(model, precision="f16") == compiled(model, precision="f16")


@pytest.mark.parametrize(
    "edit",
    [{"rope_theta": 500.0}, {"rms_norm_eps": 0.1}, {"model_type": "mistral", "sliding_window": 4}],
    ids=str,
)
def test_an_edit_of_the_config_alone_is_seen(model, edit):
    before = planned(model)
    write_json(model / "config.json", CONFIG | edit)
    assert before != planned(model) == compiled(model)


def test_new_weights_are_seen_even_if_they_lie_elsewhere(tmp_path):
    model = write_checkpoint(tmp_path / "model", tokenizer=False, tie_word_embeddings=True)
    before = planned(model)
    write_tensors(model, random_tensors(seed=1))  # With a head of its own.
    assert before != planned(model) == compiled(model)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"THREADS", b"THREADZ", 1)],
    ids=["empty", "cut", "one letter"],
)
def test_a_damaged_plan_is_made_again(model, empty_cache, damage):
    expected = planned(model)
    [file] = kept_files(empty_cache)
    file.write_bytes(damage(file.read_bytes()))
    assert planned(model) == expected == recalled(model)


def test_a_plan_that_cannot_be_kept_is_still_given(model, empty_cache):
    expected = compiled(model)
    [entry] = cache.entries()
    entry.path.with_suffix(".rushlight-plans").write_text("a file, where a folder should be")
    assert planned(model) == expected


def test_plans_do_not_repeat_the_weights(tmp_path, empty_cache):
    model = write_checkpoint(tmp_path / "model", tokenizer=False, intermediate_size=16384)
    planned(model)
    [file], [entry] = kept_files(empty_cache), cache.entries()
    assert file.stat().st_size < entry.path.stat().st_size / 8


def test_only_the_latest_plans_stay_and_they_go_with_their_weights(model, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_COMPANIONS", 2)
    for context in (4, 5, 6):
        planned(model, context=context)
    assert recalled(model, context=6) == compiled(model, context=6)
    [entry], files = cache.entries(), kept_files(empty_cache)
    assert (len(files), entry.size) == (2, sum(map(os.path.getsize, [entry.path, *files])))
    cli("cache", "clear", model)
    assert kept_files(empty_cache) == []


def test_clearing_everything_takes_plans_whose_weights_are_gone(model, empty_cache):
    planned(model)
    [entry] = cache.entries()
    entry.path.unlink()
    assert kept_files(empty_cache)
    cli("cache", "clear")
    assert kept_files(empty_cache) == []


def test_no_plan_is_kept_if_the_code_changed_while_it_was_made(model, empty_cache, monkeypatch):
    monkeypatch.setattr(plans, "code_digest", iter(["before", None]).__next__)
    planned(model)
    assert kept_files(empty_cache) == []


START = """
import sys, rushlight
with rushlight.LLM(sys.argv[1], context=8) as llm:
    print(llm.logits([1, 2, 3]).tobytes().hex())
print(*{"rushlight.compiler", "jinja2"} & sys.modules.keys())
"""


def test_a_second_start_gives_the_same_logits_without_the_slow_imports(model):
    first, second = (output_of("-c", START, model, PYTHONHASHSEED=seed).split() for seed in (1, 2))
    assert "rushlight.compiler" in first
    assert second == first[:1]


def test_a_plan_belongs_to_the_code_that_made_it(model, empty_cache, tmp_path, monkeypatch):
    package = Path(shutil.copytree(Path(rushlight.__file__).parent, tmp_path / "rushlight"))
    template = package / "kernels" / "matmul" / "gemv.wgsl"
    monkeypatch.setattr(code, "PACKAGE", package)

    planned(model)  # The files are newer than the process, as after an upgrade.
    assert kept_files(empty_cache) == []

    monkeypatch.setattr(code, "IMPORTED_AT", np.inf)
    assert planned(model) == recalled(model)
    template.write_text(template.read_text() + "\n")
    with pytest.raises(pytest.fail.Exception, match="compiled again"):
        recalled(model)
