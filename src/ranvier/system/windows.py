"""Calling Windows' own libraries, for the other modules here."""

import ctypes
import functools
import sys

assert sys.platform == "win32"

#: The handle by which any process names itself.
THIS_PROCESS = -1

_GIVE_ADDRESSES = ("CreateJobObjectW", "VirtualAlloc")


@functools.cache
def library(name: str) -> ctypes.CDLL:
    """A DLL of the system."""
    return ctypes.WinDLL(name, use_last_error=True)


def call(name: str, *arguments: object, of: str = "kernel32") -> int:
    """The result of a function that gives 0 when it fails. Integers are passed as whole words."""
    function = library(of)[name]
    function.restype = ctypes.c_ssize_t if name in _GIVE_ADDRESSES else ctypes.c_int
    result: int = function(*[ctypes.c_ssize_t(x) if isinstance(x, int) else x for x in arguments])
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
