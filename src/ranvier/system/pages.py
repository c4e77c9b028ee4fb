"""Memory that comes straight from the system: for data, and for code."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

if sys.platform == "win32":
    from ranvier.system import windows

    _COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
    _READ_AND_WRITE, _READ_AND_RUN = 0x04, 0x20

    def for_data(size: int) -> mmap.mmap:
        """Pages of zeros that are this process's alone."""
        return mmap.mmap(-1, size)

    def for_code(code: bytes) -> tuple[object, int]:
        """A copy of `code` that can run but not be written: what keeps it, and its address."""
        start = windows.call("VirtualAlloc", 0, len(code), _COMMIT_AND_RESERVE, _READ_AND_WRITE)
        # The collector finalizes what it tracks before the `__del__` methods that may still call
        # this code. It does not track arrays.
        owner = np.empty(0)
        release = weakref.finalize(owner, windows.call, "VirtualFree", start, 0, _RELEASE)
        release.atexit = False  # A daemon thread may be in it.
        ctypes.memmove(start, code, len(code))
        before = ctypes.byref(ctypes.c_uint32())
        windows.call("VirtualProtect", start, len(code), _READ_AND_RUN, before)
        windows.call("FlushInstructionCache", windows.THIS_PROCESS, start, len(code))
        return owner, start

    def return_freed() -> None:
        """Windows's heap gives freed pages back by itself."""

else:
    _process = ctypes.CDLL(None, use_errno=True)
    _HUGE_PAGE_BYTES = 2 << 20

    def for_data(size: int) -> mmap.mmap:
        """Pages of zeros that are this process's alone."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        # As NumPy does. Small pages are slow to touch and to free, and a product that walks down a
        # weight's columns would miss the TLB at every row.
        if sys.platform == "linux" and size >= _HUGE_PAGE_BYTES:
            with contextlib.suppress(OSError):  # A kernel may have no huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def for_code(code: bytes) -> tuple[object, int]:
        """A copy of `code` that can run but not be written: what keeps it, and its address."""
        pages = for_data(len(code))
        pages.write(code)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        span = ctypes.c_void_p(start), ctypes.c_size_t(len(code))
        # Linux brings an ARM's instruction cache up to date when a page first becomes executable.
        if _process.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        if sys.platform == "darwin":
            _process.sys_icache_invalidate(*span)
        return pages, start

    def return_freed() -> None:
        """Give back the freed pages that lie between blocks in use, which glibc would keep."""
        if hasattr(_process, "malloc_trim"):
            _process.malloc_trim(ctypes.c_size_t(0))
