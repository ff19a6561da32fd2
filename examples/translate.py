"""Translate English sentences to German with t5-small. Only tokens come back from the GPU."""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DynamicCache, EncoderDecoderCache, StaticCache

import rushlight

MODEL, LONGEST = "google-t5/t5-small", 128


class Decoder(torch.nn.Module):
    def __init__(self, t5: torch.nn.Module) -> None:
        super().__init__()
        self.t5, self.cache = t5, StaticCache(t5.config, max_cache_len=LONGEST)
        self.cache.early_initialization(1, t5.config.num_heads, t5.config.d_kv, torch.float32, "cpu")

    def forward(self, token: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        cache = EncoderDecoderCache(self.cache, DynamicCache())  # Only the first lasts between calls.
        return self.t5(decoder_input_ids=token, encoder_outputs=[encoded], cache=cache).logits.argmax(-1)


def main(sentences: list[str]) -> None:
    tokenizer, t5 = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    ids, start = torch.ones(1, 8, dtype=torch.int64), torch.tensor([[t5.config.decoder_start_token_id]])
    device, length = rushlight.Device(), {1: torch.export.Dim("length", max=512)}
    methods = {"encode": t5.encoder, "decode": Decoder(t5)}
    examples = {"encode": (ids,), "decode": (start, t5.encoder(ids).last_hidden_state)}
    shapes = {"encode": [length], "decode": [None, length]}
    program = rushlight.compile(methods, examples, dynamic_shapes=shapes, device=device)
    encode, decode = program.load_method("encode"), program.load_method("decode")
    for sentence in sentences:
        program.reset()  # It empties the KV cache.
        ids = device.tensor(tokenizer([f"translate English to German: {sentence}"]).input_ids)
        encoded, token, tokens = encode(ids).last_hidden_state, start, []
        while len(tokens) < LONGEST and tokenizer.eos_token_id not in tokens:
            token = decode(token, encoded)
            tokens.append(token.numpy().item())
        print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main(sys.argv[1:] or ["The house is wonderful."])
