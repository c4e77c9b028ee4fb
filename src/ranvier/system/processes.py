"""This process: its forks, its threads' stacks, its signals and its pipes."""

import ctypes
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable

#: The signals that ask a process to stop. Ctrl-Break is the SIGTERM of Windows.
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]

if sys.platform == "win32":
    from ranvier.system import windows

    STOP_SIGNALS.append(signal.SIGBREAK)
else:
    _process = ctypes.CDLL(None)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where a process can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def stack_size() -> int | None:
    """The bytes in this thread's stack, where the system tells."""
    if sys.platform == "win32":
        low, high = ctypes.c_size_t(), ctypes.c_size_t()
        windows.library("kernel32").GetCurrentThreadStackLimits(*map(ctypes.byref, (low, high)))
        return high.value - low.value
    if sys.platform == "darwin":
        _process.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(_process.pthread_get_stacksize_np(ctypes.c_void_p(threading.get_ident())))
    if sys.platform == "linux":
        attributes, size = (ctypes.c_uint64 * 16)(), ctypes.c_size_t()
        if not _process.pthread_getattr_np(ctypes.c_void_p(threading.get_ident()), attributes):
            _process.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            _process.pthread_attr_destroy(attributes)
            return size.value
    return None


def restorer(number: int) -> Callable[[], object]:
    """A function that puts back the handler that the operating system has for a signal.

    Python knows nothing of one that a library has set from C, as JAX's distributed runtime does.
    """
    if sys.platform != "win32":  # That cannot be asked for a handler.
        action = ctypes.create_string_buffer(256)  # More than any system's `struct sigaction`.
        _process.sigaction(number, None, action)
        return lambda: _process.sigaction(number, action, None)
    return lambda: None


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write to a pipe failed because its reader has gone."""
    return error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)
