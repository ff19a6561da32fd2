"""Ctrl-C at a chosen moment."""

import itertools


def interrupt_submission(patch, gpu, number):
    """Raise KeyboardInterrupt in place of the device's submission of this number, counting from 1."""
    numbers, submit = itertools.count(1), gpu.submit_passes

    def interrupted(*work):
        if next(numbers) == number:
            raise KeyboardInterrupt
        submit(*work)

    patch.setattr(gpu, "submit_passes", interrupted)
