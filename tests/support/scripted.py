"""A real `LLM`, with its template, scheduler, grammars and parser, whose tokens come from a script."""

import random
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from tokenizers import Tokenizer

import rushlight
from rushlight.core.batch import ALTERNATIVES, CacheLayout
from tests.support.checkpoints import write_checkpoint, write_tokenizer

END = 2
_TEMPLATE = (
    "{# SIGNS #}{% if tools %}<turn>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}CALLS</s>{% endfor %}"
    "<turn>assistant\nOPENING"
)
_CALLS = "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}"
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# For each family: the words by which its template is known, its special tokens, its other added tokens, and
# what its template writes of a reply.
FAMILIES = {
    "plain": ("", [], [], ""),
    "qwen3": ("<tool_call> <think>", [], _QWEN, _NO_THINKING),
    "smollm3": ("<tool_call> <think>", [], [], _NO_THINKING),
    "qwen3.5": (
        "<tool_call> <function=",
        [],
        [*_QWEN, "\n</parameter>\n"],
        _NO_THINKING.replace("{% endif", "{% else %}<think>\n{% endif"),
    ),
    "llama": ('ipython "parameters"', ["<|python_tag|>"], [], ""),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], [], ""),
    "ministral": ("[TOOL_CALLS] [ARGS] [THINK]", ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], [], ""),
    "gemma4": (
        "<|tool_call> <|channel>thought",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        [],
        "",
    ),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"],
        [],
        "{# #}",
    ),
    "lfm2": ("<|tool_call_start|>", ["<|tool_call_start|>", "<|tool_call_end|>"], [], ""),
    "phi": ("<|tool|>", [], ["<|tool_call|>", "<|/tool_call|>"], ""),
    "granite3": ("<|tool_call|> <|start_of_role|>", ["<|tool_call|>"], [], ""),
}


def write_family(folder, family, template=None, **config):
    """A tiny random checkpoint that converses as a family does."""
    signs, special, ordinary, opening = FAMILIES[family]
    calls = "" if family in ("smollm3", "phi", "granite3") else _CALLS
    usual = _TEMPLATE.replace("CALLS", calls).replace("SIGNS", signs).replace("OPENING", opening)
    write_checkpoint(folder, vocab_size=272, num_hidden_layers=1, max_position_embeddings=1 << 16)
    write_tokenizer(folder, chat_template=template or usual, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(ordinary)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class _Script:
    """Stands for the runner. Where a grammar forbids the script's token, or there is no reply, it draws."""

    vocabulary = 272
    executable = SimpleNamespace(close=lambda: None)

    def __init__(self, replies):
        self.replies, self.prompts, self.tokenizer = list(replies), [], None
        self._scripts = {}

    def reset(self):
        pass

    def submit(self, step, **_):
        return SimpleNamespace(tokens=[self._next(run.sequence) for run, _ in step.sampled], run=None)

    def collect(self, call):
        ids = [[token, token, *(t for t in range(4, 30) if t != token)] for token in call.tokens]
        rows = [[(t, -0.5 * max(i, 1)) for i, t in enumerate(row[: 1 + ALTERNATIVES])] for row in ids]
        return call.tokens, None, np.array(rows, np.float32)

    def _next(self, sequence):
        if sequence not in self._scripts:
            reply = self.replies[len(self.prompts) % len(self.replies)]
            script = [] if reply is None else [*self.tokenizer.encode(reply, add_special_tokens=False), END]
            self._scripts[sequence] = script[::-1], random.Random(len(self.prompts))
            self.prompts.append(self.tokenizer.backend.decode(sequence.tokens, skip_special_tokens=False))
        script, chance = self._scripts[sequence]
        allowed = range(self.vocabulary)
        if sequence.matcher:
            bits = np.unpackbits(sequence.matcher.forbidden.view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: self.vocabulary] == 0).tolist()
        if script and script[-1] in allowed:
            return script.pop()
        script.clear()
        endings = [END, *self.tokenizer.encode('"]},', add_special_tokens=False), *range(260, 272)]
        return chance.choice((chance.random() < 0.3 and [t for t in endings if t in allowed]) or allowed)


def scripted_llm(replies, family="qwen3", *, context=8192, parallel=8, **config):
    """The requests get `replies` in turn, round and round. `.prompts` holds their rendered prompts."""
    script, decoder = (
        _Script(replies),
        SimpleNamespace(layout=CacheLayout(context, parallel, 2048, paged=True)),
    )
    gpu = SimpleNamespace(profile=None, adapter=SimpleNamespace(is_software=True))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch("rushlight.llm.model.gpu_of", lambda _: gpu),
        patch("rushlight.llm.source.kept_decoder", lambda *_: decoder),
        patch("rushlight.llm.loading.require_room"),
        patch("rushlight.llm.engine.Runner", lambda *_: script),
    ):
        llm = rushlight.LLM(write_family(Path(folder), family, **config), weights="f32", context=context)
    script.tokenizer, llm.prompts = llm._source.tokenizer, script.prompts
    return llm
