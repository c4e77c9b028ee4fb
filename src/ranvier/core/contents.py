"""What a tensor holds, for the packages that run things on it.

These are functions and not attributes, so that no user writes to a buffer by accident. Callers must
neither change a buffer nor hand it out. A backend from outside Ranvier has `Backend.buffer_on`.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from ranvier.core.tensor import Tensor

#: The data, in the form that its backend keeps. A tracer's is None.
buffer_of: Callable[[Tensor], Any] = operator.attrgetter("_buffer")

#: The device that holds the data, or None for host data that nobody has placed.
placement_of: Callable[[Tensor], str | None] = operator.attrgetter("_placement")


def host_values(tensor: Tensor, use: str = "a NumPy array") -> NDArray[Any]:
    """The values as an array. `use` says what needs them, for the error if a tracer has none."""
    return tensor._host_array(use)


def concrete(tensor: Tensor, use: str) -> Tensor:
    """`tensor` with its data. A tracer is computed now, or raises an error that names `use`."""
    return tensor._concrete(use)


def addresses(
    tensors: Iterable[Tensor], kept: list[Any], locate: Callable[[Tensor, list[Any]], int]
) -> list[int]:
    """Where host tensors lie, as remembered or else as `locate(tensor, kept)` finds.

    Their memory joins `kept`, so that no other thread frees or writes it.
    """
    found = []
    for tensor in tensors:
        kept.append(tensor._buffer)
        found.append(tensor._address or locate(tensor, kept))
    return found


def remember_address(tensor: Tensor, address: int) -> int:
    """Note that the row-major elements of `tensor` start at `address`, and return that."""
    tensor._address = address
    return address


def copy_borrowed(tensor: Tensor) -> None:
    """Give a host tensor memory of its own, in place of an array that its owner may change."""
    tensor._buffer, tensor._address = tensor._buffer.copy(), 0
