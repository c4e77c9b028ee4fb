"""The C functions that generated code calls, and the rules by which it calls and is called."""

import contextlib
import ctypes
import sys
import time

from ranvier.system import hardware

if sys.platform == "win32":
    from ranvier.system import windows

    _LIBRARIES = [ctypes.pythonapi, windows.library("kernel32"), windows.library("ucrtbase")]

    #: `YIELD()` offers this thread's core to another.
    YIELD = "SwitchToThread"
    #: The steady clock of `clock_gettime`, or None where a performance counter takes its place.
    CLOCK_ID: int | None = None
else:
    _LIBRARIES = [ctypes.CDLL(None)]

    YIELD = "sched_yield"
    CLOCK_ID: int | None = time.CLOCK_MONOTONIC

#: Whether a stack grows only a page at a time, and what lies below its pointer may be overwritten.
HAS_STRICT_STACK = sys.platform == "win32"

#: Whether C passes arguments by Microsoft's rules for x86-64, and not by those of Linux.
IS_WIN64 = sys.platform == "win32" and hardware.architecture() == "x86_64"


def address_of(function: object) -> int:
    """Where the code of a ctypes function lies."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def find(name: str) -> int | None:
    """The address of a function of Python, of the C library or of the system."""
    for library in _LIBRARIES:
        with contextlib.suppress(AttributeError):
            return address_of(library[name])
    return None
