"""Answers a file of requests in OpenAI's batch format, here or on a Ray cluster."""
