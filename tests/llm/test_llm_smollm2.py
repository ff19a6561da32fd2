"""A real model, downloaded by name."""

import numpy as np
import pytest

import rushlight

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Explain why the sky is blue."}]


@pytest.mark.heavy
def test_f32_agrees_with_transformers_for_32_tokens(device):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    with rushlight.LLM(NAME, weights="f32", context=128, device=device) as llm:
        logits, reply = llm.logits(prompt), llm.chat(MESSAGES, max_tokens=32)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        expected = model(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 :].numpy()
    np.testing.assert_allclose(logits, expected[0], atol=0.02)  # The KV cache is f16.
    assert reply.tokens == expected[:32].argmax(axis=1).tolist()
    assert (reply.prompt_tokens, reply.text) == (len(prompt), tokenizer.decode(reply.tokens))


def test_int4_answers_a_question_and_stops(device):
    with rushlight.LLM(NAME, weights="int4", context=128, device=device) as llm:
        reply = llm.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=64)
    assert ("Paris" in reply.text, reply.finish_reason) == (True, "stop")
