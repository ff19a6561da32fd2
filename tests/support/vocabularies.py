"""Small vocabularies of each kind, trained on the spot, and text that tells tokenizers apart."""

import io
import json
from functools import cache

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "",
    " ",
    "Hello world",
    " the  quick   brown fox\t\tjumps \n\n over\r\n the lazy dog ",
    "It's 12345 o'clock, and  7 isn't 3.14159 ; I'M sure they'LL say so !",
    "def main():\n        return [x**2 for x in range(10)]  # a/b\n/c",
    "Café cafe\u0301 naïve Ünïcode ÉCOLE École \ufb01n \uff21\uff22 \u00a0end",
    "你好，世界 こんにちは 한국어 Привет мир नमस्ते \N{LLAMA}\N{ZERO WIDTH JOINER}\N{ROCKET}",  # noqa: RUF001
    "camelCaseName HTTPServer snake_case ?!...\n\n\n" + " " * 37 + "x",
    "<s>one</s>two</s> three <s> four<unk>",
    "a <mask> b<|endoftext|>c [SEP] d <eos><|end|>  e<think> f <extra>g<tool>h \u2581i",
]
_CORPUS = [*TEXTS[:-2], "the other thing is that there are three of them, rather than the one"] * 4


@cache
def sentencepiece_model(model_type="bpe", **options):
    """The bytes of a `tokenizer.model`. By default it is set up as Llama 2's is."""
    llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    usual = llama | {"vocab_size": 480, "allow_whitespace_only_pieces": True} if model_type == "bpe" else {}
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=written,
        model_type=model_type,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **{"vocab_size": 200} | usual | options,
    )
    return written.getvalue()


@cache
def definition(kind):
    """The text of a `tokenizer.json`, with steps that differ from those that Transformers' classes set."""
    special = ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE(ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        special += ["<|endoftext|>", "<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>"]
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=900, special_tokens=special, initial_alphabet=alphabet, max_token_length=6
        )
        tokenizer.decoder = decoders.ByteLevel()
    elif kind == "spaces":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        special += [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(
            vocab_size=600, special_tokens=special, limit_alphabet=60, max_token_length=6
        )
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Whitespace(),
            decoders.WordPiece(cleanup=False),
        )
        special += ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
        trainer = trainers.WordPieceTrainer(vocab_size=300, special_tokens=special)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), _compatibility_table()])
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=special, unk_token="<unk>")
    trainer.show_progress = False
    # As in Gemma's vocabulary, no token spans a line break.
    lines = "\n".join(_CORPUS).split("\n")
    tokenizer.train_from_iterator(lines if kind == "spaces" else _CORPUS, trainer)
    tokenizer.add_tokens(["<think>"])
    begin = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[begin])
    values = json.loads(tokenizer.to_str())
    values["added_tokens"] = [token for token in values["added_tokens"] if "<0x" not in token["content"]]
    return json.dumps(values)


def gguf_vocabulary(model, /, **changes):
    """GGUF metadata for a `tokenizer.ggml.model`. A change goes by its key's last part. None removes it."""
    if model == "llama":
        has_prefix = changes.get("add_space_prefix", True)
        pieces = ModelProto.FromString(sentencepiece_model(add_dummy_prefix=has_prefix)).pieces
        keys = {"tokens": [p.piece for p in pieces], "token_type": [p.type for p in pieces]}
        keys["scores"] = [p.score for p in pieces]
    else:
        values = json.loads(definition("byte-level" if model == "gpt2" else "spaces"))
        types = {text: 6 if text.startswith("<0x") else 1 for text in values["model"]["vocab"]}
        types |= {token["content"]: 3 if token["special"] else 4 for token in values["added_tokens"]}
        keys = {
            "tokens": list(types),
            "token_type": list(types.values()),
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        keys |= {"pre": "gpt-2", "merges": list(map(" ".join, values["model"]["merges"]))}
    keys |= {"model": model} | changes
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def _compatibility_table():
    model = ModelProto.FromString(sentencepiece_model("unigram"))
    return normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
