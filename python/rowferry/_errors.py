"""Every error of rowferry is an `Error`, and also the built-in exception that fits it."""


class Error(RuntimeError):
    """What went wrong, who was involved, and what to try next."""

    __module__ = "rowferry"


class InvalidError(Error, ValueError):
    pass


class RangeError(Error, IndexError):
    pass


class NonFiniteError(Error, FloatingPointError):
    pass


class FullError(Error, MemoryError):
    pass


class StalledError(Error, TimeoutError):
    pass


class CheckpointError(Error, OSError):
    pass


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass
