"""Why a request was not taken on."""

from ranvier.core.errors import Error


class BusyError(Error, RuntimeError):
    """The queue is full, so the request was not accepted. It may be sent again later."""


class ClosedError(Error, RuntimeError):
    """The serving has been closed, and accepts no more requests."""
