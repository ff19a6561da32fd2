"""Translate English to German with t5-small, as two methods of one program.

    python examples/translate.py "The house is wonderful."

The methods share the embedding and a KV cache. The encoder's result stays on the GPU: only tokens come back.
"""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DynamicCache, EncoderDecoderCache, StaticCache

import rushlight

MODEL, LONGEST = "google-t5/t5-small", 128


class Encode(torch.nn.Module):
    def __init__(self, t5: torch.nn.Module, cache: StaticCache) -> None:
        super().__init__()
        self.t5, self.cache = t5, cache

    def forward(self, ids: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        """The keys and values of the text, for each of the decoder's layers."""
        self.cache.reset()
        hidden, heads = self.t5.encoder(ids).last_hidden_state, (self.t5.config.num_heads, -1)
        layers = [block.layer[1].EncDecAttention for block in self.t5.decoder.block]
        return [tuple(f(hidden).unflatten(2, heads).transpose(1, 2) for f in (x.k, x.v)) for x in layers]


class Decode(Encode):
    def forward(self, token: torch.Tensor, text: list[tuple[torch.Tensor, ...]]) -> torch.Tensor:
        cache = EncoderDecoderCache(self.cache, DynamicCache(text))
        unread = [text[0][0].transpose(1, 2).flatten(2)]  # With `text` cached, only its shape matters.
        return self.t5(decoder_input_ids=token, encoder_outputs=unread, cache=cache).logits.argmax(-1)


def main(sentences: list[str]) -> None:
    tokenizer, t5 = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    cache = StaticCache(t5.config, max_cache_len=LONGEST)
    cache.early_initialization(1, t5.config.num_heads, t5.config.d_kv, torch.float32, "cpu")
    encode, decode, length = Encode(t5, cache), Decode(t5, cache), torch.export.Dim("length", max=512)
    ids, start = torch.ones(1, 8, dtype=torch.int64), torch.tensor([[t5.config.decoder_start_token_id]])
    device = rushlight.Device()
    program = rushlight.compile(
        {"encode": encode, "decode": decode},
        {"encode": (ids,), "decode": (start, encode(ids))},
        dynamic_shapes={"encode": [{1: length}], "decode": [None, [({2: length},) * 2] * len(cache)]},
        device=device,
    )
    for sentence in sentences:
        ids = tokenizer([f"translate English to German: {sentence}"]).input_ids
        text, token, tokens = program.load_method("encode")(device.tensor(ids)), start, []
        while len(tokens) < LONGEST and tokenizer.eos_token_id not in tokens:
            token = program.load_method("decode")(token, text)
            tokens.append(token.numpy().item())
        print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
