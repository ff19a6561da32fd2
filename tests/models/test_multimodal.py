"""A checkpoint that also takes images loads as its text model."""

import pytest

import rushlight
from rushlight import models
from tests.support.families import SIZES, TinyModel

PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def test_it_gives_the_whole_models_logits_for_text_and_says_that_it_takes_no_images(tmp_path, device, caplog):
    text = {"model_type": "mistral", "sliding_window": 9}
    config = {"model_type": "mistral3", "text_config": text, "vision_config": PIXTRAL}
    TinyModel(tmp_path, config | {"tie_word_embeddings": False}).check(device)
    assert sum("takes no images" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "paligemma"}, "paligemma"),
        ({"architectures": ["ShieldGemma2ForImageClassification"]}, "ShieldGemma2"),
        ({"text_config": SIZES | {"model_type": "spiral"}}, "spiral"),
        ({"text_config": []}, "text_config.*an object"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_another_wrapper_or_text_model_is_refused_by_name(change, named):
    with pytest.raises(rushlight.Error, match=named):
        models.from_config({"model_type": "mistral3", "text_config": SIZES} | change)
