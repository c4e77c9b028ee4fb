"""What differs by operating system."""

import os

from ranvier.core.errors import BackendError


def require_posix() -> None:
    """Raise unless the other modules here can be imported on this system."""
    if os.name != "posix":
        raise BackendError(
            "The native backend compiles only on Linux and other POSIX systems. "
            "Set RANVIER_BACKEND to numpy or xla."
        )
