"""Build a web page that names what is in a picture, with ResNet-50 on the visitor's GPU.

python examples/classify_in_browser/build.py site
python -m http.server --bind 127.0.0.1 --directory site
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

import rushlight

MODEL = "microsoft/resnet-50"


class Classifier(torch.nn.Module):
    """From a canvas's RGBA bytes to the chance of each label, so that the page does no tensor maths."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        # The statistics of ImageNet's channels, by which the model's training images were scaled.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, rgba: torch.Tensor) -> torch.Tensor:
        pixels = (rgba[..., :3] / 255 - self.mean) / self.deviation
        return self.network(pixels.permute(2, 0, 1)[None]).logits[0].softmax(0)


def main(site: Path, model: str = MODEL) -> None:
    network = AutoModelForImageClassification.from_pretrained(model)
    canvas = torch.zeros(224, 224, 4, dtype=torch.uint8)
    with rushlight.compile(Classifier(network).eval(), (canvas,)) as program:
        program.bundle(site / "model")
    (site / "labels.json").write_text(json.dumps(network.config.id2label))
    for name in ("index.html", "classify.js"):
        shutil.copy(Path(__file__).with_name(name), site)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
