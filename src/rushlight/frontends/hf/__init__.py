"""Hugging Face checkpoints of the Llama family, read without torch."""
