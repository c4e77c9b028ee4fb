"""Host memory for compiled code: the one allocator, the addresses of arguments, and arenas."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.backends.native.abi import ALIGNMENT
from ranvier.backends.numpy.kernel import Array
from ranvier.core import tracing
from ranvier.core.contents import buffer_of, remember_address
from ranvier.core.errors import AllocationError
from ranvier.core.ownership import Loan
from ranvier.core.tensor import Tensor

_BYTE = np.dtype(np.uint8)

# The C library gives blocks of these sizes back to the system when they are freed, and faulting
# their pages in again can take longer than the call that fills them. So we reuse them ourselves.
_RECYCLED_SIZES = range(64 << 10, (16 << 20) + 1)

# A larger arena goes back to the system after each call, which is long enough to pay for that.
_KEPT_ARENA_BYTES = 2 << 30

# Several times faster than NumPy's `array.ctypes.data`.
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class _Recycled(Loan):
    """Bytes whose pages serve another result, once no array is a view of them."""

    # Oldest first. It takes no lock, since a collection can free a block at any moment.
    spare: list[mmap.mmap] = []  # noqa: RUF012
    most_spare_bytes = 32 << 20
    #: None in a view or copy, to which NumPy gives this type too.
    pages: mmap.mmap | None = None

    @classmethod
    def of(cls, size: int) -> Array:
        capacity = 1 << (size - 1).bit_length()
        for pages in cls.spare[::-1]:
            if len(pages) == capacity:
                with contextlib.suppress(ValueError):  # Another thread has just taken it.
                    cls.spare.remove(pages)
                    break
        else:
            pages = mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY)
        loan = cls(size, _BYTE, pages)
        loan.pages = pages
        return loan

    def __del__(self) -> None:
        if self.pages is not None:  # It uses no global, since they go first as Python exits.
            self.spare.append(self.pages)
            while sum(map(len, self.spare)) > self.most_spare_bytes:
                del self.spare[:1]


def allocate(size: int) -> tuple[Array, int, int]:
    """Memory with `size` aligned bytes: the array, their offset in it, and their address."""
    try:
        block = _Recycled.of(size) if size in _RECYCLED_SIZES else np.empty(size + ALIGNMENT, _BYTE)
    except (MemoryError, OSError, ValueError):
        raise AllocationError(
            f"A compiled function needs {size / 2**30:,.1f} GiB in one piece, and there is not "
            "that much. Check the shapes, or work in smaller batches."
        ) from None
    address = ctypes.addressof(_first_byte(block))
    padding = -address % ALIGNMENT
    return block, padding, address + padding


def address_of(tensor: Tensor, keep: list[Any]) -> int:
    """Where the elements of `tensor` lie in row-major order. A copy made for that joins `keep`."""
    array = buffer_of(tensor)
    try:
        return remember_address(tensor, ctypes.addressof(_first_byte(array)))
    except (TypeError, ValueError):  # It is traced, strided, read-only, empty or bfloat16.
        if isinstance(tensor, tracing.Tracer):
            raise tracing.leaked(tensor) from None
    if array.flags.c_contiguous:
        return remember_address(tensor, int(array.ctypes.data))
    block, padding, address = allocate(array.nbytes)
    np.ndarray(array.shape, array.dtype, block, padding)[...] = array
    keep.append(block)
    return address


class Arena:
    """Working memory for one call at a time. Programs share arenas, which grow to fit."""

    __slots__ = ("_block", "address", "size", "status")

    def __init__(self, size: int) -> None:
        self._block, _, self.address = allocate(size)
        self.size = size
        self.status = ctypes.c_int64.from_address(self.address)
        self.status.value = 0


_idle_arenas: list[Arena] = []


def take_arena(size: int) -> Arena:
    """An arena of at least `size` bytes that no other call is using."""
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size)


def return_arena(arena: Arena) -> None:
    """Keep `arena` for the next call."""
    if arena.size <= _KEPT_ARENA_BYTES:
        _idle_arenas.append(arena)
