"""The errors that Rushlight raises. Each message names the cause and, where there is one, the remedy."""


class Error(Exception):
    """The base of every error that Rushlight raises."""

    __module__ = "rushlight"


class FormatError(Error):
    """A file is missing, damaged or not what it claims to be."""


class UnsupportedError(Error):
    """A valid model uses something that Rushlight does not implement."""


class ShapeError(Error):
    """An op's operands do not fit together."""


class InputError(Error):
    """A call's arguments are wrong."""


class PromptTooLongError(InputError):
    """A prompt has more tokens than the context."""


class CapacityError(InputError):
    """A size that depends on data, and has no bound, is beyond the room that was planned for it."""

    def __init__(self, needed: int, room: int) -> None:
        super().__init__(needed, room)
        self.needed = needed

    def __str__(self) -> str:
        return (
            "a size that depends on data is {}, and the program has room for {}; ".format(*self.args)
            + "give that size a bound in the model, as in torch._check(size <= 4096)"
        )


class DeviceError(Error):
    """The GPU is absent, lost, closed or out of memory."""
