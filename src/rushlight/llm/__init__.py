"""Text generation: tokens, sampling, chat and the server."""

from rushlight.llm.model import LLM
