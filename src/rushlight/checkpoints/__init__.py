"""The files that models come in: the Hub, tensors by name, tokenizers, and the disk cache."""
