"""Host memory for compiled code: the one allocator, the addresses of arguments, and arenas."""

import collections
import ctypes
import mmap
import weakref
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
from ranvier.system.pages import for_data

_BYTE = np.dtype(np.uint8)

# The C library gives blocks of these sizes back to the system when they are freed, and faulting
# their pages in again can take longer than the call that fills them. So we reuse them ourselves.
_RECYCLED_SIZES = range(64 << 10, (16 << 20) + 1)
_SPARE_BYTES_OF_A_SIZE = 8 << 20

# A larger arena goes back to the system after each call, which is long enough to pay for that.
_KEPT_ARENA_BYTES = 2 << 30

# Several times faster than NumPy's `array.ctypes.data`.
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class _Lease:
    """Lives as long as a loan. An array cannot hold its own receipt, which it would drop first."""

    receipt: "_Receipt"


class _Receipt(weakref.ref[_Lease]):
    """The pages behind a loan. It joins the spare ones once no array is a view of the loan."""

    pages: mmap.mmap


# By size. Appending runs no Python code, in which a Ctrl-C would be lost, and takes no lock.
_spare = {
    size: collections.deque[_Receipt](maxlen=max(_SPARE_BYTES_OF_A_SIZE // size, 1))
    for size in (1 << bits for bits in range(32))
    if size in _RECYCLED_SIZES
}


def _lend(size: int) -> Loan:
    capacity = 1 << (size - 1).bit_length()
    try:
        pages = _spare[capacity].pop().pages
    except IndexError:
        pages = for_data(capacity)
    loan = Loan(size, _BYTE, pages)
    lease = vars(loan)["lease"] = _Lease()
    lease.receipt = _Receipt(lease, _spare[capacity].append)
    lease.receipt.pages = pages
    return loan


def allocate(size: int) -> tuple[Array, int, int]:
    """Memory with `size` aligned bytes: the array, their offset in it, and their address."""
    try:
        block = _lend(size) if size in _RECYCLED_SIZES else np.empty(size + ALIGNMENT, _BYTE)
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
