"""Whole jobs from a model's name: embedding, reranking, transcribing and training."""
