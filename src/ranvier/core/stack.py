"""Threads with room for Ranvier's work. Compiled libraries crash when their stack runs out."""

import threading

from ranvier.core.errors import BackendError
from ranvier.system import processes

# LLVM overruns 48 KiB, and LAPACK 64. musl gives its threads 128.
_LEAST_BYTES = 64 << 10
LAPACK_BYTES = 96 << 10
_OWN_BYTES = 8 << 20

_starting = threading.RLock()
_own = threading.local()


def require_room(least: int = _LEAST_BYTES) -> None:
    """Raise if this thread's stack has fewer than `least` bytes."""
    if threading.get_ident() == threading.main_thread().ident:
        return
    if not hasattr(_own, "size"):
        _own.size = processes.stack_size()
    if (size := _own.size) is not None and size < least:
        raise BackendError(
            f"This thread has a stack of {size >> 10} KiB, and Ranvier needs {least >> 10}. "
            "Call threading.stack_size(0), for the default, before starting the thread."
        )


def start(thread: threading.Thread) -> None:
    """Start a thread of Ranvier's own, however small `threading.stack_size` has been set."""
    with _starting:
        theirs = threading.stack_size()  # Reading it also restores the default.
        try:
            threading.stack_size(max(theirs, _OWN_BYTES) if theirs else 0)
            thread.start()
        finally:
            threading.stack_size(theirs)


processes.at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)
