"""Host memory for compiled code: the addresses of arguments, results and arenas."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ranvier.backends.native.abi import ALIGNMENT
from ranvier.backends.numpy.kernel import Array
from ranvier.core import tracing
from ranvier.core.errors import AllocationError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_BYTE = np.dtype(np.uint8)

# Results this small share one allocation. Any of them keeps it alive, so it must stay small.
_SHARED_BYTES = 512

# A larger arena goes back to the system after each call, which is long enough to pay for that.
_KEPT_ARENA_BYTES = 2 << 30

# Several times faster than NumPy's `array.ctypes.data`.
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


# glibc keeps freed memory up to twice the largest block that the process has ever freed. Freeing
# one such block lets calls with up to 16 MiB of results reuse their pages, not fault in new ones.
_PRIMING_BYTES = 8 << 20
np.empty(_PRIMING_BYTES, _BYTE)


def allocate(size: int) -> tuple[Array, int, int]:
    """Memory with `size` aligned bytes: the array, their offset in it, and their address."""
    try:
        block = np.empty(size + ALIGNMENT, _BYTE)
    except (MemoryError, ValueError):
        raise AllocationError(
            f"A compiled function needs {size / 2**30:,.1f} GiB in one piece, and there is not "
            "that much. Check the shapes, or work in smaller batches."
        ) from None
    address = ctypes.addressof(_first_byte(block))
    padding = -address % ALIGNMENT
    return block, padding, address + padding


def address_of(tensor: Tensor, keep: list[Array]) -> int:
    """Where the elements of `tensor` lie in row-major order. A copy made for that joins `keep`."""
    array = tensor._buffer
    try:
        tensor._address = ctypes.addressof(_first_byte(array))
        return tensor._address
    except (TypeError, ValueError):  # It is traced, strided, read-only, empty or bfloat16.
        if isinstance(tensor, tracing.Tracer):
            raise tracing.leaked(tensor) from None
    if array.flags.c_contiguous:
        tensor._address = int(array.ctypes.data)
        return tensor._address
    block, padding, address = allocate(array.nbytes)
    np.ndarray(array.shape, array.dtype, block, padding)[...] = array
    keep.append(block)
    return address


class ResultLayout:
    """How the results of one program are allocated."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._results: list[tuple[Spec, int | None]] = []
        self._shared_size = 0
        for spec in specs:
            is_shared = spec.nbytes <= _SHARED_BYTES
            self._results.append((spec, self._shared_size if is_shared else None))
            self._shared_size += is_shared * (spec.nbytes + -spec.nbytes % 16)
        self._shares = any(offset is not None for _, offset in self._results)

    def allocate(self, placement: str | None, addresses: list[int]) -> list[Tensor]:
        """Tensors for the results, which hold no values yet. Their addresses join `addresses`."""
        if self._shares:
            shared, start, shared_address = allocate(self._shared_size)
        tensors = []
        for spec, offset in self._results:
            if offset is None:
                block, padding, address = allocate(spec.nbytes)
            else:
                block, padding, address = shared, start + offset, shared_address + offset
            array: Array = np.ndarray(spec.shape, spec.dtype, block, padding)
            tensors.append(Tensor(spec, array, placement, address))
            addresses.append(address)
        return tensors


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
