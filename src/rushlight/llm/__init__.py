"""Text generation: scheduling, sampling, grammars, tool calls and text."""

from rushlight.llm.model import LLM
