"""Published models with their real weights, against eager PyTorch. They download about 1 GB."""

import runpy

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import rushlight
from rushlight.api.verify import relative_error
from tests.support.processes import ROOT

pytestmark = pytest.mark.heavy


def sentences(transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [["A short one.", "And a rather longer sentence, which pads the first."], ["Hi"], ["a b c"] * 3]
    calls = [dict(tokenizer(batch, padding=True, return_tensors="pt")) for batch in texts]
    axes = {0: Dim("batch", max=4), 1: Dim("length", max=64)}
    return transformers.AutoModel.from_pretrained(name), calls, dict.fromkeys(calls[0], axes)


def images(name):
    def build(transformers):
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model, [{"pixel_values": torch.randn(1, 3, 224, 224)}], None

    return build


def speech(transformers):
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return model, [{"input_features": torch.randn(1, 80, 3000)}], None


def text(transformers):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    calls = [{"input_ids": torch.randint(50257, (1, length))} for length in (12, 1)]
    return model, calls, {"input_ids": {1: Dim("length", max=32)}}


MODELS = {
    "minilm": sentences,
    "resnet": images("microsoft/resnet-50"),
    "vit": images("google/vit-base-patch16-224"),
    "whisper": speech,
    "distilgpt2": text,
}


@pytest.mark.parametrize(
    ("name", "via"), [*((name, "compile") for name in MODELS), ("minilm", "pte"), ("resnet", "pte")]
)
def test_matches_eager(name, via, device):
    import transformers

    torch.manual_seed(0)
    model, calls, shapes = MODELS[name](transformers)
    if via == "compile":
        program = rushlight.compile(model, (), calls[0], dynamic_shapes=shapes, device=device)
    else:
        program = rushlight.load(
            rushlight.export_pte(model, (), calls[0], dynamic_shapes=shapes), device=device
        )
    with program, torch.no_grad():
        method = program.load_method("forward")
        for call in calls:
            pairs = zip(method.execute(list(call.values())), pytree.tree_leaves(model(**call)), strict=True)
            error = max(relative_error(actual, expected) for actual, expected in pairs)
            print(f"{name} through {via}: error {error:.1e}, {len(method.last_run.dispatches)} dispatches")
            assert error < 1e-3


@pytest.mark.parametrize("name", ["minilm", "resnet"])
@torch.no_grad()
def test_matches_eager_through_torch_compile(name, device):
    import transformers

    torch.manual_seed(0)
    model, calls, _ = MODELS[name](transformers)
    fast = torch.compile(model, backend="rushlight", options={"device": device}, fullgraph=True)
    for call in calls[::2]:
        pairs = zip(pytree.tree_leaves(fast(**call)), pytree.tree_leaves(model(**call)), strict=True)
        error = max(relative_error(actual, expected) for actual, expected in pairs)
        print(f"{name} through torch.compile: error {error:.1e}")
        assert error < 1e-3


def test_generate_through_torch_compile(device):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, before = model.generate(prompt, **options), device.stats.submissions
    model.forward = torch.compile(model.forward, backend="rushlight", options={"device": device})
    result = model.generate(prompt, **options)
    error = relative_error(torch.cat(result.logits), torch.cat(expected.logits))
    print(f"distilgpt2's generate through torch.compile: error {error:.1e}, {device.stats}")
    assert result.sequences.equal(expected.sequences)
    assert error < 1e-3
    assert device.stats.submissions >= before + 8


def test_the_translation_example_gives_generates_text(capsys):
    import transformers

    example = runpy.run_path(str(ROOT / "examples" / "translate.py"))
    texts = ["My brother reads a book in the garden every evening.", "The house is wonderful."]
    example["main"](texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["MODEL"])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(example["MODEL"])
    prompts = tokenizer(
        [f"translate English to German: {x}" for x in texts], padding=True, return_tensors="pt"
    )
    expected = model.generate(**prompts, max_new_tokens=128, num_beams=1)
    assert capsys.readouterr().out.splitlines() == tokenizer.batch_decode(expected, skip_special_tokens=True)
