"""The exceptions of gpulanes. Each has the values of its message as attributes."""

from __future__ import annotations

from pathlib import Path


class Error(Exception):
    """The base class of all errors of gpulanes."""

    def __init__(self, message: str, **values: object) -> None:
        super().__init__(message)
        vars(self).update(values)


class InvalidArgument(Error, ValueError):
    """A call was refused, and changed nothing. `name` is the op, input or node, if there is one."""

    name: str | None = None


class UnreadableFile(Error, OSError):
    """The model's file at `path`, or one with its weights, cannot be read."""

    path: Path


class InvalidModel(Error, ValueError):
    """The model is damaged, contradicts itself or is beyond a limit."""


class Unsupported(Error, NotImplementedError):
    """A model or an option needs what gpulanes does not have. `items` lists each such thing."""

    items: list[str]


class ExchangeError(Error, BufferError):
    """A tensor cannot be shared by DLPack in the way that was asked for."""


class OutOfMemory(Error, MemoryError):
    """The `requested` bytes do not fit beside the `live` ones. The runtime stays usable."""

    requested: int
    live: int
    limit: int


class TooManyStreams(Error):
    """As many streams are open as their `limit` allows."""

    limit: int


class Unavailable(Error):
    """A device or a library is missing, or the runtime was made before a fork."""


class TaskFailed(Error):
    """The `task` failed. It is the one that was waited for, or one whose output that reads."""

    task: str
    reason: str


class Cancelled(Error):
    """The work was cancelled, or work whose output it reads."""


class DeadlineExceeded(Error, TimeoutError):
    """The work did not reach the device in time, or a shutdown did not end in time."""


class DeviceLost(Error):
    """Nothing will work on the device again, for the `reason` that the driver gave."""

    reason: str


class ShutDown(Error):
    """The runtime has been shut down."""
