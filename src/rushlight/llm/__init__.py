"""Text generation: tokens, sampling, chat and the server."""
