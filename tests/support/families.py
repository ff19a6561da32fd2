"""Holds a family to Transformers and to llama.cpp, on a tiny model with every parameter perturbed.

model = TinyModel(tmp_path, {"model_type": "mistral", "sliding_window": 9})
model.check(device)                 # The checkpoint, as Transformers saved it.
model.check(device, model.gguf())   # Its GGUF form. `gguf` takes the options of `write_gguf`.
model.check_llama_cpp(model.gguf()) # That the file means the same to llama.cpp. Mark such a test `heavy`.
"""

import copy
import subprocess

import numpy as np

import rushlight
from tests.support.checkpoints import CONFIG, VOCABULARY, write_json, write_tokenizer
from tests.support.gguf_files import write_gguf

SIZES = CONFIG | {"pad_token_id": 0}
# On a software adapter this takes two steps to prefill, and laps the ring of a window of up to 20.
PROMPT = np.random.default_rng(0).integers(4, VOCABULARY, size=150).tolist()
NEW_TOKENS = 10
CONTEXT = 168

_TEXT = "The quick brown fox jumps over the lazy dog, and runs off into the woods"
_EXACT = ["--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]


class TinyModel:
    """`config` changes `SIZES`; if it has a `text_config`, that does, and the model is multimodal.

    With `as_given`, `config.json` keeps these spellings, as published files do, and not Transformers' latest.
    """

    def __init__(self, folder, config, *, as_given=False):
        import torch
        import transformers

        if "text_config" in config:
            sizes = {name: value for name, value in SIZES.items() if name != "model_type"}
            config = config | {"text_config": sizes | config["text_config"]}
            auto = transformers.AutoModelForImageTextToText
        else:
            config, auto = SIZES | config, transformers.AutoModelForCausalLM
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        self.model = auto.from_config(settings, attn_implementation="eager").eval().requires_grad_(False)
        for tensor in filter(torch.is_floating_point, self.model.state_dict().values()):
            if tensor.ndim > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
        self.folder = folder / "model"
        self.model.save_pretrained(self.folder)
        if as_given:
            write_json(self.folder / "config.json", config)
        write_json(self.folder / "generation_config.json", {"eos_token_id": []})
        write_tokenizer(self.folder)

    def logits(self, ids):
        """Transformers', after each token."""
        import torch

        return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def gguf(self, **options):
        """Writes the GGUF form, by default in f32, and gives its path."""
        return write_gguf(self.folder, self.folder.with_suffix(".gguf"), **{"types": "F32"} | options)

    def load(self, device, file=None, **options):
        usual = {"kv_cache": "f32", "context": CONTEXT} | ({} if file else {"weights": "f32"})
        return rushlight.LLM(file or self.folder, device=device, **usual | options)

    def check(self, device, file=None, *, atol=2e-4, prompt=PROMPT, **options):
        """Logits after a prefill and after one token; then each greedy token and its rivals' scores.

        `options` are `LLM`'s.
        """
        with self.load(device, file, **options) as llm:
            first, last = llm.logits(prompt[:1]), llm.logits(prompt)
            reply = llm.generate(prompt, max_tokens=NEW_TOKENS, logprobs=5)
        tokens = reply.tokens
        expected = self.logits(prompt + tokens)
        np.testing.assert_allclose(first, expected[0], atol=atol)
        np.testing.assert_allclose(last, expected[len(prompt) - 1], atol=atol)
        greedy = expected[len(prompt) - 1 : -1].argmax(axis=1).tolist()
        assert tokens == greedy != [], f"Rushlight gives {tokens}, and Transformers {greedy}"
        for logits, step in zip(expected[len(prompt) - 1 :], reply.logprobs, strict=False):
            logprobs = logits - np.logaddexp.reduce(logits)
            np.testing.assert_allclose(list(step.top.values()), logprobs[list(step.top)], atol=2 * atol)

    def check_llama_cpp(self, file, *, atol=1e-3):
        """Its logits after a text and its greedy tokens are Transformers'. It needs its programs on PATH."""
        saved = self.folder.with_name("llama.cpp")
        _llama_cpp("llama-debug", file, "--save-logits", "--logits-output-dir", saved)
        ids = np.fromfile(next(saved.glob("*-tokens.bin")), np.int32).tolist()
        [logits] = (
            np.fromfile(path, np.float32) for path in saved.glob("*.bin") if "tokens" not in path.name
        )
        np.testing.assert_allclose(logits, self.logits(ids)[-1], atol=atol)

        # Its session file counts its tokens in the third word, and then lists them, perhaps without the last.
        session, greedy = saved / "session", ["--temp", 0, "--predict", NEW_TOKENS + 1, "-no-cnv"]
        session.unlink(missing_ok=True)
        _llama_cpp("llama-completion", file, *greedy, "--prompt-cache", session, "--prompt-cache-all")
        words = np.fromfile(session, np.int32)
        tokens = words[3 + len(ids) : 3 + words[2]].tolist()
        expected = self.logits(ids + tokens)[len(ids) - 1 :].argmax(axis=1).tolist()
        assert tokens == expected[:-1], f"llama.cpp gives {tokens}, and Transformers {expected}"
        assert len(tokens) >= NEW_TOKENS or SIZES["eos_token_id"] in expected


def _llama_cpp(program, file, *options):
    command = [program, "--model", file, "--prompt", _TEXT, "--ctx-size", CONTEXT, "--threads", 1, *_EXACT]
    done = subprocess.run([*map(str, [*command, *options])], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
