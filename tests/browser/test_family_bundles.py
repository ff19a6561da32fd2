"""A family with windows, shared caches and per-layer embeddings answers in its page as Transformers does."""

import pytest

from rushlight.llm import decoder
from tests.browser.test_chat_page import REPLIES, user
from tests.models.test_gemma import E2B
from tests.support.families import TinyModel


@pytest.mark.slow
@pytest.mark.parametrize("tab", ["chromium"], indirect=True)
def test_gemma_4(page, site, device, tmp_path, monkeypatch):
    for name in ("_SOFTWARE_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(decoder, name, 24)  # So that the prompt laps each ring.
    model = TinyModel(tmp_path, E2B)
    with model.load(device) as llm:
        llm.bundle(site.root / "gemma")
    conversations = [[user("The quick brown fox jumps over the lazy dog")], [user("The quick brown cat")]]
    for reply in page.evaluate(REPLIES, ["/gemma", "software", conversations, {}, {"max_tokens": 6}]):
        greedy = model.logits(reply["prompt"] + reply["tokens"])[len(reply["prompt"]) - 1 : -1].argmax(axis=1)
        assert reply["tokens"] == greedy.tolist() != []
