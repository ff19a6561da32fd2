"""Inputs for ops that round their activations."""

import numpy as np


def near_codes(rows, width, seed=0):
    """Rows that span 255 steps of their own size, each value up to 0.3 of a step from a whole one."""
    rng = np.random.RandomState(seed)
    steps = rng.randint(-99, 155, (rows, width)) + rng.uniform(-0.3, 0.3, (rows, width))
    steps[:, :2] = -100, 155
    return (steps * rng.uniform(0.005, 0.02, (rows, 1))).astype(np.float32)
