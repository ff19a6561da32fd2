"""Readers of ExecuTorch's files. They trust nothing in them."""
