"""Who can see a tensor's memory: giving it away, and keeping things for as long as it lives."""

import functools
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Generic, NoReturn, TypeVar

import numpy as np

from ranvier.core.errors import DonatedError
from ranvier.core.tensor import Tensor

_Value = TypeVar("_Value")


class Loan(np.ndarray):
    """Bytes that an allocator has lent out, and that nothing sees but through this array."""


class _Donated(Tensor):
    """What a donated tensor turns into. It keeps its type, and has no data."""

    __slots__ = ()

    @property
    def _buffer(self) -> NoReturn:
        raise DonatedError(
            f"This {self.spec} tensor was donated to a jitted function, whose result may be in its "
            "memory. Use that result, or leave the argument out of donate=. To keep a value, "
            "take copy.copy of it before the call."
        )

    def __repr__(self) -> str:
        return f"Donated({self.spec})"


class _Watch(weakref.ref[Tensor]):
    """A reference whose callback also runs when the tensor is donated."""

    __slots__ = ()


class WhileAlive(Generic[_Value]):
    """Values that are forgotten when any tensor that they were made from is freed or donated.

    A key may therefore hold the tensors' `id`s. A value must not refer to them: see `twin`.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[_Value, list[_Watch]]] = {}

    def get(self, key: Hashable) -> _Value | None:
        """The value under `key`, if its tensors are all still there."""
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, tensors: Iterable[Tensor], value: _Value) -> _Value:
        """Remember `value` under `key`, and return it."""
        # Ctrl-C could cut a Python function short, and a later tensor with the same `id` would
        # then find this value. No signal's handler runs inside `pop`.
        forget = functools.partial(self._entries.pop, key)
        self._entries[key] = value, [_Watch(tensor, forget) for tensor in tensors]
        return value

    def __del__(self) -> None:
        self._entries.clear()  # Its watches refer to it, so it would wait for the collector.


def twin(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory. It outlives `tensor`, and keeps that memory unwritten."""
    return Tensor(tensor.spec, tensor._buffer, tensor._placement, tensor._address)


def give_up(tensor: Tensor) -> None:
    """Let go of the memory of `tensor`, and make any later use of it an error."""
    if type(tensor) is not Tensor:
        return
    for watch in weakref.getweakrefs(tensor):
        if type(watch) is _Watch:
            watch.__callback__(watch)
    tensor._address, tensor._buffer = 0, None
    tensor.__class__ = _Donated


def take_back(tensor: Tensor, spare: Tensor) -> None:
    """Undo `give_up` with a twin whose values have not changed."""
    if is_donated(tensor):
        tensor.__class__ = Tensor
        tensor._buffer = spare._buffer


def is_donated(tensor: Tensor) -> bool:
    """Whether `tensor` has been given up."""
    return type(tensor) is _Donated


def is_unshared(tensor: Tensor) -> bool:
    """Whether nothing but `tensor` can see its memory: no other tensor, array, view or file.

    Whatever can see it holds a reference to the buffer, or to the array that it is a view of.
    """
    if _holders(tensor, "_buffer") > 1:
        return False
    array = tensor._buffer
    if not isinstance(array, np.ndarray):
        return True
    if not array.flags.carray:
        return False
    if array.base is None:
        return array.flags.owndata
    if _holders(array, "base") > 1:
        return False
    return isinstance(array.base, Loan) or (
        type(array.base) is np.ndarray and array.base.flags.owndata
    )


def _holders(owner: object, attribute: str) -> int:
    # No variable holds the value, because Python 3.14 does not always count those.
    return sys.getrefcount(getattr(owner, attribute)) - 1
