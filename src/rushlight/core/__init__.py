"""Errors, element types and integer expressions: the vocabulary of every other layer."""
