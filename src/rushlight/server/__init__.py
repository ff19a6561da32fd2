"""An OpenAI-compatible HTTP server for one model. It needs the `[serve]` extra."""
