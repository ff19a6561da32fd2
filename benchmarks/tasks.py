"""Embedding against sentence-transformers, and transcribing against Transformers, on CUDA if there is any.

python -m benchmarks.tasks --audio speech.wav
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import rushlight
from rushlight.nn.log_mel import SAMPLE_RATE
from rushlight.tasks.audio import open_recording

PEER_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"f32": torch.float32, "f16": torch.float16}
LEAST_COSINE = {"f32": 0.9999, "f16": 0.999}
WORDS = "the a of and to in river market quickly village paper window music travel green seven history"


def timed(call: Callable[[], Any], runs: int) -> tuple[float, Any]:
    """The median seconds, after one call to warm up, and the result."""
    result, samples = call(), []
    for _ in range(runs):
        started = time.perf_counter()
        call()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples), result


def mixed_texts(count: int) -> list[str]:
    """From a few words to a few hundred, with a median of 40."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(40), 0.8, count).clip(3, 350).astype(int)
    return [" ".join(generator.choice(WORDS.split(), length)) for length in lengths]


def embedding(arguments: argparse.Namespace, dtype: str) -> Iterator[dict[str, object]]:
    """From strings to vectors on the host. The peer runs at several batch sizes."""
    from sentence_transformers import SentenceTransformer

    texts = mixed_texts(arguments.texts)
    with rushlight.Embedder(arguments.embedder, precision=dtype) as embedder:
        seconds, ours = timed(partial(embedder.embed, texts, normalize_embeddings=True), arguments.runs)
    yield {"runtime": "rushlight", "texts_per_second": len(texts) / seconds}
    peer = SentenceTransformer(arguments.embedder, device=PEER_DEVICE).to(DTYPES[dtype])
    for batch in arguments.peer_batches:
        encode = partial(peer.encode, texts, batch_size=batch, normalize_embeddings=True)
        seconds, theirs = timed(encode, arguments.runs)
        if not (cosine := float((ours * theirs).sum(1).min())) >= LEAST_COSINE[dtype]:
            raise RuntimeError(f"the vectors in {dtype} differ from the peer's, with a cosine of {cosine}")
        runtime = f"sentence-transformers ({PEER_DEVICE}, batch {batch})"
        yield {"runtime": runtime, "texts_per_second": len(texts) / seconds, "least_cosine": cosine}


def transcribing(arguments: argparse.Namespace, dtype: str) -> Iterator[dict[str, object]]:
    """From one window's samples to its greedy tokens, so the log-mel and the encoder are counted too."""
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    peer = WhisperForConditionalGeneration.from_pretrained(arguments.whisper).to(PEER_DEVICE, DTYPES[dtype])
    window = peer.config.max_source_positions // 50
    extract = WhisperFeatureExtractor(peer.config.num_mel_bins, chunk_length=window)
    with open_recording(arguments.audio) as recording:
        samples, _ = recording.window(window * SAMPLE_RATE)

    def generate() -> list[int]:
        mel = extract(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=PEER_DEVICE)
        features = mel.input_features.to(PEER_DEVICE, DTYPES[dtype])
        tokens = peer.generate(features, language=arguments.language, force_unique_generate_call=True)[0]
        return [token for token in tokens.tolist() if token < peer.config.eos_token_id]

    with rushlight.Transcriber(arguments.whisper, precision=dtype) as transcriber:
        transcribe = partial(transcriber.transcribe, samples, arguments.language, timestamps=False)
        seconds, transcript = timed(transcribe, arguments.runs)
    ours = [token for segment in transcript.segments for token in segment.tokens]
    yield {"runtime": "rushlight", "tokens": len(ours), "tokens_per_second": len(ours) / seconds}
    seconds, theirs = timed(generate, arguments.runs)
    figures = {
        "tokens": len(theirs),
        "tokens_per_second": len(theirs) / seconds,
        "same_tokens": ours == theirs,
    }
    yield {"runtime": f"transformers ({PEER_DEVICE})", **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="google-bert/bert-base-uncased")
    parser.add_argument("--texts", type=int, default=8192, help="0 leaves embedding out")
    parser.add_argument("--peer-batches", nargs="+", type=int, default=[32, 128, 512])
    parser.add_argument("--whisper", default="openai/whisper-small")
    parser.add_argument("--audio", help="about 30 seconds of speech; without it, transcribing is left out")
    parser.add_argument("--language", default="en")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for task, is_wanted in ((embedding, arguments.texts), (transcribing, arguments.audio)):
        for dtype in arguments.dtypes if is_wanted else ():
            for row in task(arguments, dtype):
                print(json.dumps({"task": task.__name__, "dtype": dtype} | row), flush=True)


if __name__ == "__main__":
    main()
