"""Tiny random embedders, rerankers and Whispers, written without torch."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.tensors import Tensors
from rushlight.core.dtypes import DType
from rushlight.models import encoders
from rushlight.models.whisper import Whisper
from rushlight.nn.texts import Texts
from tests.support.checkpoints import write_json, write_tensors

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>"]
ENCODER = {
    "model_type": "bert",
    "vocab_size": len(SPECIAL_TOKENS) + len(BYTES),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 162,
    "layer_norm_eps": 1e-5,
    "pad_token_id": 1,
}
LANGUAGES = ["en", "de", "fr"]
_CONTROLS = [
    "endoftext",
    "startoftranscript",
    *LANGUAGES,
    "translate",
    "transcribe",
    "startofprev",
    "nospeech",
    "notimestamps",
]
CONTROLS = {name: len(BYTES) + number for number, name in enumerate(_CONTROLS)}
WHISPER = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "vocab_size": len(BYTES) + len(CONTROLS) + 51,
    "d_model": 32,
    "num_mel_bins": 80,
    "max_source_positions": 50,  # A window of one second.
    "max_target_positions": 32,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 64}.items()
    },
    **{f"{role}_token_id": CONTROLS["endoftext"] for role in ("bos", "eos", "pad")},
    "decoder_start_token_id": CONTROLS["startoftranscript"],
}
_CLASSES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "mpnet": "MPNet"}


def write_embedder(folder, *, pooling=None, modules=("Normalize",), settings=None, own=None, **config):
    """`config` changes `ENCODER`, and `modules` follow the pooling. The rest go into files of their own."""
    folder = _write_encoder(folder, ENCODER | config, "hidden_states")
    names = ["Transformer", "Pooling", *modules]
    listed = [
        {"name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    for module in listed[1:]:
        (folder / module["path"]).mkdir()
    write_json(folder / "modules.json", listed)
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32} | pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 160} | (own or {}))
    write_json(folder / "config_sentence_transformers.json", settings or {})
    if "Dense" in modules:
        write_json(folder / "2_Dense/config.json", {"in_features": 32, "out_features": 24})
        write_tensors(folder / "2_Dense", _random({"linear.weight": (24, 32), "linear.bias": (24,)}))
    return folder


def write_reranker(folder, **config):
    name = _CLASSES[(ENCODER | config)["model_type"]]
    head = {"architectures": [f"{name}ForSequenceClassification"], "id2label": {"0": "score"}}
    return _write_encoder(folder, ENCODER | head | config, "score")


def write_whisper(folder, *, seed=0, multilingual=True):
    """It writes only lower-case letters."""
    folder, whisper, shapes = Path(folder), Whisper(Settings(WHISPER, "")), _Shapes(None)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", WHISPER)
    whisper.encode(nn.Weights(shapes), ir.full((100, 80), 0, DType.F32))
    whisper.decode(nn.Weights(shapes), ir.full((1,), 0, DType.I32), 0)
    tensors = _random(shapes.asked, seed)
    # Otherwise a tied head would only repeat its input.
    tensors["model.decoder.embed_tokens.weight"] *= 0.3
    write_tensors(folder, tensors)

    controls = [f"<|{name}|>" for name in CONTROLS]
    _byte_tokenizer([*BYTES, *controls], controls).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "WhisperTokenizer"})
    unwritten = [i for i, name in enumerate(BYTES) if not "a" <= name <= "z"] + list(CONTROLS.values())[1:]
    generation = {name: value for name, value in WHISPER.items() if name.endswith("token_id")} | {
        "is_multilingual": multilingual,
        "max_length": WHISPER["max_target_positions"],
        "max_initial_timestamp_index": 5,
        "no_timestamps_token_id": CONTROLS["notimestamps"],
        "prev_sot_token_id": CONTROLS["startofprev"],
        "suppress_tokens": unwritten,
        "begin_suppress_tokens": [CONTROLS["endoftext"], BYTES.index("a")],
    }
    if multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": CONTROLS[code] for code in LANGUAGES}
        generation["task_to_id"] = {task: CONTROLS[task] for task in ("transcribe", "translate")}
    write_json(folder / "generation_config.json", generation)
    return folder


def _write_encoder(folder, config, method):
    folder, encoder = Path(folder), encoders.from_config(config)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    shapes = _Shapes(f"{encoder.prefix}." if method == "score" else None)
    ir.trace(lambda trace: trace.finish([getattr(encoder, method)(nn.Weights(shapes), Texts(trace, 8, 8))]))
    write_tensors(folder, _random(shapes.asked))

    is_bert = config["model_type"] == "bert"
    tokenizer = _byte_tokenizer([*SPECIAL_TOKENS, *BYTES], SPECIAL_TOKENS)
    pair = "<s> $A </s> $B:1 </s>:1" if is_bert else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
    write_json(
        folder / "tokenizer_config.json", settings | {"model_input_names": inputs, "model_max_length": 48}
    )
    return folder


def _byte_tokenizer(names, special):
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


class _Shapes(Tensors):
    """It notes what a model asks for, and claims to hold whatever has the prefix."""

    def __init__(self, prefix):
        self.asked, self._prefix = {}, prefix

    def __contains__(self, name):
        return name == f"{self._prefix}embeddings.word_embeddings.weight"

    def form(self, name, shape, *, is_matrix):
        self.asked[name] = shape
        return DType.F32


def _random(shapes, seed=0):
    generator, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        noise = generator.standard_normal(shape, np.float32)
        if len(shape) == 1:
            tensors[name] = 0.2 * noise + (not name.endswith("bias"))
        else:
            tensors[name] = noise if "embed" in name else noise * np.prod(shape[1:]) ** -0.5
    return tensors
