"""LoRA's loss and gradients on packed examples, against PEFT on each example by itself."""

from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight.api.model import Model
from rushlight.checkpoints.lora import write_lora
from rushlight.frontends.objective import name_of
from rushlight.ir.optimizers import AdamW
from rushlight.ir.reference import interpret
from rushlight.llm.source import read_source
from rushlight.plan.profile import BASELINE
from rushlight.tasks.finetune import adapted
from rushlight.tasks.finetune.records import IGNORED, Example
from rushlight.tasks.finetune.settings import Settings
from rushlight.tasks.finetune.tuner import Tuner
from rushlight.tasks.train.methods import training_methods
from tests.models.test_gemma import E2B
from tests.support.checkpoints import VOCABULARY, as_loaded, write_checkpoint
from tests.support.families import TinyModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SETTINGS = Settings(rank=4, lora_alpha=6.0)
GEMMA_2 = {
    "model_type": "gemma2",
    "sliding_window": 9,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 3.0,
}
FAMILIES = {
    "qwen 2": {"model_type": "qwen2"},
    "qwen 3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "phi 3": {"model_type": "phi3", "partial_rotary_factor": 0.5},
    "granite": {"model_type": "granite", "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "gemma 2": GEMMA_2,
    "gemma 4": E2B,
}


def example(length, unlabelled):
    tokens = np.random.default_rng(length).integers(4, VOCABULARY, size=length, dtype=np.int32)
    return Example(tokens, np.array([IGNORED] * unlabelled + [*tokens[unlabelled + 1 :], IGNORED], np.int32))


EXAMPLES = [example(37, 20), example(2, 0), example(14, 3)]


def assert_pefts(model, factors, loss, gradients, folder):
    import peft
    import torch

    write_lora(folder, factors, SETTINGS.lora_alpha, "base", None)
    model, total = peft.PeftModel.from_pretrained(model, folder, is_trainable=True), 0
    for tokens, labels in EXAMPLES:
        logits = model(input_ids=torch.tensor(tokens[None]).long(), use_cache=False).logits[0]
        targets = torch.tensor(labels).long()
        total += torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    total.backward()
    assert loss == pytest.approx(total.item(), rel=1e-5)
    trained = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert len(trained) == len(gradients)
    for name, expected in trained.items():
        found = gradients[name.removeprefix("base_model.model.").replace(".default", "")]
        assert expected.any()
        np.testing.assert_allclose(found, expected, atol=2e-4 * expected.abs().max().item(), err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_gradients_in_the_interpreter(family, tmp_path):
    tiny = TinyModel(tmp_path, FAMILIES[family])
    checkpoint = read_source(tiny.folder, weights="f32").checkpoint
    # So small a binding cuts the head into shards and the loss into pieces.
    profile, settings = (
        replace(BASELINE, binding_bytes=30_000),
        replace(SETTINGS, gradient_checkpointing="gemma" in family),
    )
    model = adapted.Adapted(checkpoint, settings, profile, tokens=60, lanes=4)
    generator, factors = np.random.default_rng(0), model.objective.parameters
    state = {name_of(x): generator.normal(0, 0.05, x.shape).astype(np.float32) for x in factors}
    loss, *gradients = interpret(model.objective.graph, model.inputs(EXAMPLES), state)
    assert_pefts(tiny.model, state, loss, dict(zip(state, gradients, strict=True)), tmp_path)


def check_on_device(model, folder, weights, settings, device, tmp_path):
    tuner = Tuner(device._gpu, read_source(folder, weights=weights).checkpoint, settings, tokens=40)
    tuner.step(
        EXAMPLES, 0.02
    )  # The second factors start at zero, which would hide the first ones' gradients.
    factors, tokens = tuner.factors(), sum(x.labelled for x in EXAMPLES)
    evaluated = tuner.loss(EXAMPLES)
    tuner.training.executable.poison_scratch()
    assert tuner.step(EXAMPLES, 0.0) == pytest.approx(evaluated, rel=1e-5)
    gradients = tuner.training.read([f"{name}:gradient" for name in factors]).values()
    assert_pefts(model, factors, evaluated * tokens, dict(zip(factors, gradients, strict=True)), tmp_path)


@pytest.mark.slow
def test_gradients_through_4_bit_weights(device, tmp_path):
    from transformers import AutoModelForCausalLM

    base = write_checkpoint(tmp_path / "base")
    rounded = AutoModelForCausalLM.from_pretrained(
        write_checkpoint(tmp_path / "rounded", tensors=as_loaded(base, "int4"))
    )
    check_on_device(rounded, base, "int4", SETTINGS, device, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("kernels", ["device", "gpu_kernels"])
def test_windows_caps_and_recomputing_on_the_device(kernels, tmp_path, request):
    tiny = TinyModel(tmp_path, GEMMA_2 | {"intermediate_size": 64, "num_key_value_heads": 4})
    settings = replace(SETTINGS, targets=("q_proj", "k_proj", "v_proj"), gradient_checkpointing=True)
    check_on_device(tiny.model, tiny.folder, "f32", settings, request.getfixturevalue(kernels), tmp_path)


def test_memory_grows_with_the_tokens_but_not_with_their_square_or_their_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(adapted, "MOST_LOGITS", 1 << 22)
    folder = write_checkpoint(tmp_path, vocab_size=8192, num_hidden_layers=1, tie_word_embeddings=True)
    checkpoint, settings = (
        read_source(folder, weights="f32").checkpoint,
        replace(SETTINGS, targets=("k_proj",)),
    )
    model = adapted.Adapted(checkpoint, settings, BASELINE, tokens=4096, lanes=1)
    plan, _ = Model(training_methods(model.objective, AdamW()), fuse=False).compile(BASELINE)
    # The logits would take 128 MiB, and one layer's scores 256.
    assert plan.nbytes < 80 << 20


def test_a_model_with_experts_is_refused_by_name(tmp_path):
    config = {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
    with pytest.raises(rushlight.Error, match="no backward pass for"):
        checkpoint = read_source(write_checkpoint(tmp_path, **config), weights="f32").checkpoint
        adapted.Adapted(checkpoint, SETTINGS, BASELINE, tokens=8, lanes=1)
