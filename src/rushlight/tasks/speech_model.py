"""A Whisper checkpoint, read without a device, and its plan.

The plan has three methods, each of which leaves state for the next:
    listen(samples [window]) makes the log-mel;
    encode() makes the keys and values of the sound;
    decode(history [3], rule [1], position [1]) gives the results of `SpeechTokens.choose`.
"""

from __future__ import annotations

from pathlib import Path

from rushlight import ir, nn
from rushlight.api.model import Model
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.tensors import Form
from rushlight.checkpoints.tokenizer import read_tokenizer
from rushlight.compiler import compile_graphs
from rushlight.core.dtypes import DType, float_type
from rushlight.core.errors import UnsupportedError
from rushlight.formats.files import blaming
from rushlight.models.whisper import Whisper
from rushlight.nn.log_mel import FRAME, HOP, SAMPLE_RATE, log_mel
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Weights
from rushlight.tasks.kinds import Name, open_checkpoint
from rushlight.tasks.speech_tokens import SpeechTokens

TICK = 2 * HOP
"""The samples from one timestamp to the next."""

_FEATURES: dict[str, tuple[object, ...]] = {
    "sampling_rate": (SAMPLE_RATE,),
    "hop_length": (HOP,),
    "n_fft": (FRAME,),
}


class SpeechModel:
    def __init__(self, model: Name, revision: str | None, weights: str | None, precision: str) -> None:
        self._precision = float_type("precision", precision)
        with blaming(model):
            repository, values = open_checkpoint(model, revision, "transcriber")
            if (model_type := values.get("model_type")) != "whisper":
                raise UnsupportedError(f"the model_type {model_type!r:.60} cannot transcribe; whisper can")
            self.name = Path(repository.name).resolve().name
            config = Settings(values, "config.json")
            self._whisper = whisper = Whisper(config)
            self.window = whisper.max_source_positions * TICK
            """The samples that the encoder takes at once."""
            self.context = whisper.max_target_positions
            repository.settings("preprocessor_config.json").require_fixed(_FEATURES)
            if (tokenizer := read_tokenizer(repository)) is None:
                raise repository.lacks("it has no tokenizer.json", "save the tokenizer beside the model")
            self.tokenizer = tokenizer
            tokenizer.backend.encode_special_tokens = True  # A prompt is only text.
            generation = repository.settings("generation_config.json")
            self.tokens = SpeechTokens(
                tokenizer.backend, generation if generation.unread else config, whisper.vocab_size
            )
            self._tensors = SafetensorsTensors(
                repository, "f32" if weights is None else weights, tied=False, ignored=""
            )
            self._tensors.quantize(lambda: self._trace()[1])

    def compile(self, profile: Profile) -> tuple[Plan, Weights]:
        """The spectrogram spans more decades than f16 does, so it is f32 at any precision."""
        graphs, _ = self._trace()
        exact = Model({"listen": graphs.pop("listen")}).optimized(profile)
        return compile_graphs(exact | Model(graphs, self._precision).optimized(profile), profile)

    def _trace(self) -> tuple[dict[str, ir.Graph], dict[str, Form]]:
        whisper, w = self._whisper, nn.Weights(self._tensors)
        mel = ir.State("log-mel", (self.window // HOP, whisper.num_mel_bins), DType.F32)

        def listen(trace: ir.Trace) -> ir.Graph:
            samples = trace.input([self.window], DType.F32, "samples")
            return trace.finish([], {mel(): log_mel(samples, whisper.num_mel_bins)})

        def encode(trace: ir.Trace) -> ir.Graph:
            return trace.finish([], whisper.encode(w, mel()))

        def decode(trace: ir.Trace) -> ir.Graph:
            sizes = {"history": 3, "rule": 1, "position": 1}
            history, rule, position = (trace.input([size], DType.I32, name) for name, size in sizes.items())
            logits, updates = whisper.decode(w, ir.narrow(history, 0, 0, 1), trace.element(position, 0))
            return trace.finish(self.tokens.choose(logits, history, rule), updates)

        graphs = {build.__name__: ir.trace(build) for build in (listen, encode, decode)}
        w.require_all_used()
        return graphs, w.forms
