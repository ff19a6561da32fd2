"""In the page too, a model with recurrent or window layers answers afresh, whatever ran before."""

import pytest

from rushlight.llm import decoder
from tests.support.browser import assert_tint_compiles
from tests.support.families import PROMPT, TinyModel
from tests.support.hybrids import LFM2, QWEN3_5

# It abandons each generation after `count` tokens, while later steps are in flight.
GENERATE = """async ([folder, profile, prompt, count]) => {
  const { Decoder } = await import(`${folder}/decoder.js`);
  const { load } = await import(`${folder}/rushlight.js`);
  const settings = await (await fetch(`${folder}/chat.json`)).json();
  if (!globalThis.decoder) {
    const method = (await load(folder, { profile })).loadMethod(settings.decoder.method);
    const execute = (inputs, options) => {
      globalThis.lengths.push(inputs[0].shape.at(-1));
      return method.execute(inputs, options);
    };
    const program = { profile, loadMethod: () => ({ inputs: method.inputs, execute }) };
    globalThis.decoder = new Decoder(program, settings.decoder);
  }
  globalThis.lengths = [];
  const tokens = [];
  for await (const token of decoder.generate(prompt, count + 5, settings.sampling)) {
    if (tokens.push(token) === count) break;
  }
  return [tokens, lengths];
}"""
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("config", "profile"),
    [
        pytest.param(QWEN3_5, "software", marks=pytest.mark.slow),
        pytest.param(QWEN3_5, "baseline", marks=pytest.mark.heavy),
        pytest.param(LFM2, "software", marks=pytest.mark.heavy),
        pytest.param({"model_type": "gpt2", "num_hidden_layers": 1}, "software", marks=pytest.mark.heavy),
        pytest.param(
            QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text"}, "software", marks=pytest.mark.heavy
        ),
        pytest.param({"model_type": "mistral", "sliding_window": 6}, "software", marks=pytest.mark.heavy),
    ],
)
def test_turns_and_branches_give_transformers_tokens(
    page, site, device, tmp_path, monkeypatch, config, profile
):
    monkeypatch.setattr(decoder, "_SOFTWARE_CHUNK", 24)
    monkeypatch.setattr(decoder, "_GPU_CHUNK", 24)
    model, name = TinyModel(tmp_path, config), config["model_type"]
    with model.load(device) as llm:
        llm.bundle(site.root / name)

    def reply(prompt):
        """Its tokens, and how many of the prompt's were computed in steps of more than one."""
        tokens, lengths = page.evaluate(GENERATE, [f"/{name}", profile, prompt, 4])
        assert tokens == model.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
        return tokens, sum(length for length in lengths if length > 1)

    first = PROMPT[:45]
    second = first + reply(first)[0] + PROMPT[100:112]
    assert reply(second)[1] in (12, 13)
    assert reply(second[:-3] + PROMPT[120:125])[1] <= 10
    reply(first[:20] + PROMPT[130:133])
    if "Chrome" in page.evaluate("navigator.userAgent"):
        assert_tint_compiles(page, site.root / name)
