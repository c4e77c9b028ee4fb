"""Loading linked code into this process, which needs no LLVM."""

import ctypes
import errno
import mmap
import os
import sys
import weakref

from ranvier.backends.native.disk import Entry
from ranvier.core.errors import AllocationError, BackendError, Error

_SPAN = ctypes.c_void_p, ctypes.c_size_t

_process = ctypes.CDLL(None, use_errno=True)
_process.mmap.argtypes = [*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_process.mmap.restype = ctypes.c_ssize_t
_process.mprotect.argtypes = [*_SPAN, ctypes.c_int]
_process.munmap.argtypes = _SPAN


class Library:
    """The code of `entry`, in memory that can run but not be written, until this is dropped."""

    def __init__(self, entry: Entry) -> None:
        size, flags = len(entry.code), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = _process.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if start == -1:
            raise _refusal()
        # At exit, daemon threads may still be running this code.
        weakref.finalize(self, _process.munmap, start, size).atexit = False

        ctypes.memmove(start, entry.code, size)
        for name, offset in entry.facts["imports"].items():
            ctypes.c_void_p.from_address(start + offset).value = _imported(name)
        # Linux brings an ARM's instruction cache up to date when a page first becomes executable.
        if _process.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise _refusal()
        if sys.platform == "darwin":
            _process.sys_icache_invalidate(ctypes.c_void_p(start), ctypes.c_size_t(size))
        self.addresses: dict[str, int] = {
            name: start + offset for name, offset in entry.facts["exports"].items()
        }


def function_address(function: object) -> int:
    """Where the code of a ctypes function lies."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _imported(name: str) -> int:
    try:
        return function_address(_process[name])
    except AttributeError:
        raise BackendError(
            f"Compiled code needs the C function {name}, which this Python was not linked with. "
            "Set RANVIER_BACKEND to numpy or xla."
        ) from None


def _refusal() -> Error:
    if (number := ctypes.get_errno()) == errno.ENOMEM:
        return AllocationError("There is no memory left for compiled code. Free some and retry.")
    return BackendError(
        f"The system does not let this process run code that it has made ({os.strerror(number)}). "
        "Allow that in its SELinux or systemd policy, or set RANVIER_BACKEND to numpy."
    )
