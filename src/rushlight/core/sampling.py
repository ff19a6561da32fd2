"""What the host and the sampling kernels agree on."""

SETTINGS = ("repetition_penalty", "temperature", "top_k", "top_p", "min_p", "first_seed", "second_seed")
"""The order of the numbers that say how a token is chosen."""
