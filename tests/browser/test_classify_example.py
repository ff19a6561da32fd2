"""The image classifier in examples/, with a tiny network in place of ResNet-50."""

import numpy as np
import pytest
from PIL import Image


@pytest.mark.slow
def test_the_page_shows_the_chances_that_torch_gives(page, site, tmp_path):
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    from examples.classify_in_browser import build

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=7)
    network = ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    build.main(site.root / "classify", str(tmp_path))
    rgba = np.random.default_rng(0).integers(0, 256, (224, 224, 4), np.uint8)
    Image.fromarray(rgba[..., :3]).save(tmp_path / "picture.png")

    page.goto(f"{site.url}/classify/")
    page.wait_for_selector("input:enabled")
    page.set_input_files("input", tmp_path / "picture.png")
    page.wait_for_selector("li")

    best = build.Classifier(network)(torch.from_numpy(rgba)).topk(5)
    labels = [text.split()[1] for text in page.locator("li").all_inner_texts()]
    assert labels == [config.id2label[index] for index in best.indices.tolist()]
    chances = page.eval_on_selector_all("progress", "(bars) => bars.map((bar) => bar.value)")
    np.testing.assert_allclose(chances, best.values.tolist(), atol=1e-4)
