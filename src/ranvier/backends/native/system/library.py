"""Loading linked code into this process, which needs no LLVM."""

import ctypes
import errno
import mmap
import os
import struct
import sys

from ranvier.backends.native.disk import Entry
from ranvier.core.errors import AllocationError, BackendError, Error

_process = ctypes.CDLL(None, use_errno=True)


class Library:
    """The code of `entry`, in memory that can run but not be written, until this is dropped."""

    def __init__(self, entry: Entry) -> None:
        # A finalizer would free it too soon: the collector runs those before any `__del__` method,
        # which may still call this code.
        try:
            self._memory = mmap.mmap(-1, len(entry.code), mmap.MAP_PRIVATE)
        except OSError as error:
            raise _refusal(error.errno or 0) from None
        self._memory.write(entry.code)
        for name, offset in entry.facts["imports"].items():
            struct.pack_into("P", self._memory, offset, _imported(name))

        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        span = ctypes.c_void_p(start), ctypes.c_size_t(len(entry.code))
        # Linux brings an ARM's instruction cache up to date when a page first becomes executable.
        if _process.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise _refusal(ctypes.get_errno())
        if sys.platform == "darwin":
            _process.sys_icache_invalidate(*span)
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


def _refusal(number: int) -> Error:
    if number == errno.ENOMEM:
        return AllocationError("There is no memory left for compiled code. Free some and retry.")
    return BackendError(
        f"The system does not let this process run code that it has made ({os.strerror(number)}). "
        "Allow that in its SELinux or systemd policy, or set RANVIER_BACKEND to numpy."
    )
