"""Errors, element types, integer expressions, the batch contract and files: what every layer shares."""
