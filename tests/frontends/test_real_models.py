"""Published models with their real weights, against eager PyTorch. They download about 1 GB."""

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import rushlight
from rushlight.api.verify import relative_error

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
