"""Conversations: tools and thinking, from a request to a prompt and from the reply back to its parts."""
