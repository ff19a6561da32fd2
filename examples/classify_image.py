"""Name what is in a picture, with ResNet-50 on the GPU.

python examples/classify_image.py photo.jpg
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import rushlight

MODEL = "microsoft/resnet-50"
# The statistics of ImageNet's channels, by which the model's training images were scaled.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def main(path: str) -> None:
    picture = ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))
    pixels = torch.from_numpy((np.float32(picture) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]

    model = AutoModelForImageClassification.from_pretrained(MODEL)
    with rushlight.compile(model, (pixels.contiguous(),)) as classify:
        best = classify(pixels).logits[0].softmax(0).topk(5)
    for chance, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"{chance:4.0%}  {model.config.id2label[label]}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
