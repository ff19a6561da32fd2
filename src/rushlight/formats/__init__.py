"""Readers of ExecuTorch's files, GGUF and SentencePiece models. They trust nothing in them."""
